// One step of an optimizer or of a DyNet trainer: the norm, clipping, the state and the update.
#pragma once

#include <optional>

#include "bindings/handle.h"
#include "values/update.h"

namespace plait {

// Adds one to a count in a dict. Being native, it cannot be interrupted by a signal handler.
void increment(nb::handle counts, nb::handle key);

class OptimizerStep {
 public:
  // The gradients are all multiplied by `scale`, and then clipped to `max_norm`.
  OptimizerStep(double scale, std::optional<double> max_norm)
      : scale_(scale), max_norm_(max_norm) {}

  // A gradient with no values is zero. One that `is_spare` may be overwritten.
  void add(nb::handle parameter, GradientTerm gradient, bool is_spare = false);

  bool clips() const { return max_norm_ && norm() > *max_norm_; }
  // None, or else the parameter to blame if the gradients are not finite, and must not be applied.
  nb::object not_finite() const;

  // Updates the parameters and the `Stepper`'s state and counts the step, or throws and does not.
  // There are coefficients for each parameter, or one set for them all.
  void take(nb::handle tensor_class, nb::handle stepper,
            std::span<const Coefficients> coefficients);

 private:
  double norm() const { return std::abs(scale_) * std::sqrt(sum_squares_); }
  double shrink() const { return clips() ? *max_norm_ / norm() : 1; }

  double scale_;
  std::optional<double> max_norm_;
  std::vector<nb::object> parameters_;
  std::vector<ParameterUpdate> updates_;
  double sum_squares_ = 0, most_squares_ = -1;
  nb::handle largest_ = Py_None;  // The parameter that has `most_squares_`.
};

}  // namespace plait

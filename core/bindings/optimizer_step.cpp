#include "bindings/optimizer_step.h"

#include <nanobind/stl/string_view.h>

#include <cmath>

#include "base/error.h"
#include "graph/trace.h"

namespace plait {
namespace {

// A parameter's running arrays, which start as zeros.
nb::object running_state(nb::handle parameter, nb::dict states, size_t count,
                         nb::handle tensor_class) {
  if (nb::object state = states.get(parameter, nb::none()); !state.is_none()) return state;
  const Weights& weights = *Handle::of(parameter).parameter();
  nb::list zeros;
  while (zeros.size() < count) {
    zeros.append(Handle::make(Handle::checked_class(tensor_class),
                              Array::zeros(weights.type, weights.device())));
  }
  return states.attr("setdefault")(parameter, zeros);
}

}  // namespace

void increment(nb::handle counts, nb::handle key) {
  const nb::ft_object_guard guard(counts);
  const nb::handle count = PyDict_GetItem(counts.ptr(), key.ptr());
  counts[key] = (count ? nb::cast<uint64_t>(count) : 0) + 1;
}

void OptimizerStep::add(nb::handle parameter, GradientTerm gradient, bool is_spare) {
  if (updates_.empty()) parameters_.reserve(8), updates_.reserve(8);
  updates_.push_back({.weights = Handle::of(parameter).parameter(),
                      .rows = std::move(gradient.rows),
                      .gradient = std::move(gradient.values),
                      .gradient_is_spare = is_spare});
  parameters_.push_back(nb::borrow(parameter));
  const double own = gradient.sum_squares;
  if (own > most_squares_ || std::isnan(own)) most_squares_ = own, largest_ = parameter;
  sum_squares_ += own;
}

nb::object OptimizerStep::not_finite() const {
  return norm() * shrink() < std::numeric_limits<float>::max() ? nb::none() : nb::borrow(largest_);
}

void OptimizerStep::take(nb::handle tensor_class, nb::handle stepper,
                         std::span<const Coefficients> coefficients) {
  const auto interned = PyUnicode_InternFromString;
  static const nb::handle rule_key = interned("rule"), states_key = interned("states"),
                          steps_key = interned("steps"), hogwild_key = interned("hogwild");
  const nb::object attributes = checked(PyObject_GenericGetDict(stepper.ptr(), nullptr));
  const size_t rule = find_update_rule(nb::cast<std::string_view>(attributes[rule_key]));
  const bool hogwild = nb::cast<bool>(attributes[hogwild_key]);
  const auto states = nb::cast<nb::dict>(attributes[states_key]);
  const auto scale = float(scale_ * shrink());
  if (coefficients.size() != 1 && coefficients.size() != updates_.size()) {
    fail(Fault::value, "expected coefficients for each parameter");
  }
  size_t elements = 0;
  for (size_t at = 0; at < updates_.size(); ++at) {
    ParameterUpdate& update = updates_[at];
    update.coefficients = coefficients[coefficients.size() == 1 ? 0 : at];
    update.coefficients.scale = scale;
    elements += (update.rows ? update.gradient->type : update.weights->type).size;
    for (nb::handle array :
         running_state(parameters_[at], states, update_rules[rule].states, tensor_class)) {
      // State follows its parameter, which may have been moved, or loaded beside it on the host.
      Handle& handle = Handle::of(array);
      update.state.push_back(on_device(handle.constant(), update.weights->device()));
      if (update.state.back() != handle.constant()) handle.target = update.state.back();
    }
  }
  {
    const WithoutPython outside(elements * Update::work_per_element >= work_worth_leaving);
    const Timed timed("update");
    apply_updates(rule, updates_, hogwild);
  }
  increment(attributes, steps_key);
}

}  // namespace plait

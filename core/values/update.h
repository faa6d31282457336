#pragma once

#include "values/gradient_sum.h"
#include "values/weights.h"

namespace plait {

// One parameter's part in an optimizer's step.
struct ParameterUpdate {
  std::shared_ptr<Weights> weights;
  std::shared_ptr<Array>
      rows;  // Null for a dense gradient. Otherwise distinct row numbers, on the host.
  std::shared_ptr<Array> gradient;  // Null means zero.
  Coefficients coefficients;
  std::vector<std::shared_ptr<Array>> state;
  // If the caller has no more use for the gradient, the new weights may overwrite it. It is in
  // cache, so keeping the old weights for a graph then costs nothing.
  bool gradient_is_spare = false;
};

// Applies a rule to all of the parameters as one step, or throws and changes nothing.
void apply_updates(size_t rule, std::vector<ParameterUpdate>& updates, bool hogwild);

// Puts the parameters on a device, as one step.
void move_weights(const std::vector<std::shared_ptr<Weights>>& weights, Device& device);

// Replaces the parameters' values as one step. Arrays that are on their devices become theirs.
void assign_weights(const std::vector<std::shared_ptr<Weights>>& weights,
                    const std::vector<std::shared_ptr<Array>>& values);

// Multiplies the parameters by a factor, as one step. For a table that is only ever read by rows,
// a factor a little below 1 takes constant time.
void scale_weights(const std::vector<Weights*>& all, double factor);

// Replaces one row of a table by values that are on the host.
void assign_row(Weights& table, int64_t row, const Array& values);

}  // namespace plait

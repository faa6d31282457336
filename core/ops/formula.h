#pragma once

#include "ops/functions.h"

namespace plait {

// Functions applied to some inputs and to each other's results. Values are numbered: first the
// inputs, and then the result of each call.
struct Formula {
  using Value = uint16_t;
  struct Call {
    const Function* function;
    std::array<Value, 3> arguments;
  };

  static Formula of(const Function& function);

  Value call(const Function& function, std::array<Value, 3> arguments);
  // This formula with `inner`, which has one result, in place of one of its inputs.
  Formula with_input_replaced(size_t input, const Formula& inner) const;

  // From the inputs to the results.
  ScalarExpression forward() const;

  // From the inputs, then the results, then the results' gradients, to the inputs' gradients.
  struct Backward {
    ScalarExpression expression;
    std::vector<size_t> targets;  // For each output, the input whose gradient it is.
  };
  Backward backward() const;
  // From the same, to each result's gradient with all that flows into it from the other results.
  ScalarExpression completion() const;

  size_t inputs;
  std::vector<Call> calls;
  std::vector<Value> results;
};

}  // namespace plait

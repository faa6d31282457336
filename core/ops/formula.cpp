#include "ops/formula.h"

#include <algorithm>

namespace plait {
namespace {

Function::Scalars arguments_of(const Formula::Call& call, const std::vector<Scalar>& values) {
  Function::Scalars arguments;
  for (size_t k = 0; k < call.function->arity; ++k) arguments[k] = values[call.arguments[k]];
  return arguments;
}

// Every value of the formula. With `results_given`, the results are read and not computed again.
std::vector<Scalar> values_of(const Formula& formula, ExpressionBuilder& builder,
                              bool results_given) {
  std::vector<Scalar> values;
  for (size_t input = 0; input < formula.inputs; ++input) values.push_back(builder.input(input));
  for (const Formula::Call& call : formula.calls) {
    const size_t result =
        std::ranges::find(formula.results, values.size()) - formula.results.begin();
    values.push_back(results_given && result < formula.results.size()
                         ? builder.input(formula.inputs + result)
                         : call.function->value(arguments_of(call, values)));
  }
  return values;
}

// Every value's gradient, or nothing. Values in between are computed again, which costs less than
// fetching them from memory would.
std::vector<Scalar> gradients_of(const Formula& formula, ExpressionBuilder& builder) {
  const auto& [inputs, calls, results] = formula;
  const std::vector<Scalar> values = values_of(formula, builder, true);
  std::vector<Scalar> gradients(values.size());
  for (size_t k = 0; k < results.size(); ++k) {
    gradients[results[k]] = builder.input(inputs + results.size() + k);
  }
  for (size_t value = values.size(); value-- > inputs;) {
    const Formula::Call& call = calls[value - inputs];
    if (!gradients[value] || !call.function->gradients) continue;
    const Function::Scalars flows =
        call.function->gradients(arguments_of(call, values), values[value], gradients[value]);
    for (size_t k = 0; k < call.function->arity; ++k) {
      Scalar& total = gradients[call.arguments[k]];
      if (flows[k]) total = total ? total + flows[k] : flows[k];
    }
  }
  return gradients;
}

}  // namespace

Formula Formula::of(const Function& function) {
  Formula formula{function.arity};
  formula.results = {formula.call(function, {0, 1, 2})};
  return formula;
}

Formula::Value Formula::call(const Function& function, std::array<Value, 3> arguments) {
  calls.push_back({&function, arguments});
  return Value(inputs + calls.size() - 1);
}

Formula Formula::with_input_replaced(size_t input, const Formula& inner) const {
  Formula joined{inputs + inner.inputs - 1};
  // Adds the calls of `part`, given the new numbers of its inputs, and gives its new results.
  const auto append = [&](const Formula& part, std::vector<Value> numbers) {
    for (Call call : part.calls) {
      for (Value& argument : std::span(call.arguments.data(), call.function->arity)) {
        argument = numbers[argument];
      }
      numbers.push_back(joined.call(*call.function, call.arguments));
    }
    std::vector<Value> results;
    for (Value result : part.results) results.push_back(numbers[result]);
    return results;
  };
  std::vector<Value> inner_inputs, own_inputs;
  for (size_t k = 0; k < inner.inputs; ++k) inner_inputs.push_back(Value(input + k));
  for (size_t k = 0; k < inputs; ++k) own_inputs.push_back(k < input ? k : k + inner.inputs - 1);
  own_inputs[input] = append(inner, inner_inputs)[0];
  joined.results = append(*this, own_inputs);
  return joined;
}

ScalarExpression Formula::forward() const {
  ExpressionBuilder builder;
  const std::vector<Scalar> values = values_of(*this, builder, false);
  std::vector<Scalar> outputs;
  for (Value result : results) outputs.push_back(values[result]);
  return builder.finish(outputs);
}

Formula::Backward Formula::backward() const {
  ExpressionBuilder builder;
  const std::vector<Scalar> gradients = gradients_of(*this, builder);
  std::vector<Scalar> outputs;
  std::vector<size_t> targets;
  for (size_t input = 0; input < inputs; ++input) {
    if (!gradients[input]) continue;
    outputs.push_back(gradients[input]);
    targets.push_back(input);
  }
  return {builder.finish(outputs), targets};
}

ScalarExpression Formula::completion() const {
  ExpressionBuilder builder;
  const std::vector<Scalar> gradients = gradients_of(*this, builder);
  std::vector<Scalar> outputs;
  for (Value result : results) outputs.push_back(gradients[result]);
  return builder.finish(outputs);
}

}  // namespace plait

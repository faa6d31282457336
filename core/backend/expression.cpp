#include "backend/expression.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/error.h"

namespace plait {
namespace {

template <class Instruction>
auto operands_of(Instruction& instruction) {
  return std::span(instruction.operands, operand_count(instruction.opcode));
}

}  // namespace

Scalar ExpressionBuilder::add(Instruction instruction) {
  const auto same = [&](const Instruction& other) {
    return other.opcode == instruction.opcode && other.input == instruction.input &&
           std::bit_cast<uint32_t>(other.constant) ==
               std::bit_cast<uint32_t>(instruction.constant) &&
           std::ranges::equal(other.operands, instruction.operands);
  };
  const auto index = uint16_t(std::ranges::find_if(code_, same) - code_.begin());
  if (index == code_.size()) code_.push_back(instruction);
  return {this, index};
}

ScalarExpression ExpressionBuilder::finish(std::span<const Scalar> outputs) const {
  const size_t count = code_.size();
  std::vector<uint32_t> needed_by(count);
  std::vector<size_t> last_use(count);
  for (size_t output = 0; output < outputs.size(); ++output) {
    needed_by[outputs[output].index] |= 1u << output;
    last_use[outputs[output].index] = count;
  }
  for (size_t at = count; at-- > 0;) {
    if (!needed_by[at]) continue;
    for (uint16_t operand : operands_of(code_[at])) {
      needed_by[operand] |= needed_by[at];
      last_use[operand] = std::max(last_use[operand], at);
    }
  }

  ScalarExpression expression;
  std::vector<uint16_t> register_of(count);
  std::vector<size_t> busy_until;  // By register.
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  const auto is_constant = [&](size_t at) { return code_[at].opcode == Opcode::constant; };
  std::ranges::stable_partition(order, is_constant);
  for (size_t at : order) {
    if (!needed_by[at]) continue;
    Instruction& instruction = expression.code.emplace_back(code_[at]);
    instruction.needed_by = needed_by[at];
    if (std::ranges::count(outputs, at, &Scalar::index) == 1) {
      instruction.output =
          uint8_t(std::ranges::find(outputs, at, &Scalar::index) - outputs.begin() + 1);
    }
    for (uint16_t& operand : operands_of(instruction)) operand = register_of[operand];
    if (instruction.opcode == Opcode::input || instruction.opcode == Opcode::random) {
      expression.inputs.push_back(instruction.input);
      instruction.input = uint16_t(expression.inputs.size() - 1);
    }
    const size_t vacant =
        std::ranges::find_if(busy_until, [&](size_t until) { return until <= at; }) -
        busy_until.begin();
    if (vacant == busy_until.size()) busy_until.emplace_back();
    busy_until[vacant] = is_constant(at) ? count : last_use[at];
    instruction.result = register_of[at] = uint16_t(vacant);
  }
  if (busy_until.size() > ScalarExpression::most_registers) {
    fail(Fault::value, "expected an expression of at most ", ScalarExpression::most_registers,
         " live values, got ", busy_until.size());
  }
  for (Scalar output : outputs) expression.outputs.push_back(register_of[output.index]);
  return expression;
}

Scalar apply(Opcode opcode, std::initializer_list<Term> terms) {
  ExpressionBuilder& builder = *std::ranges::find_if(terms, [](const Term& term) {
                                  return bool(term.scalar);
                                })->scalar.builder;
  Instruction instruction{.opcode = opcode};
  uint16_t* operand = instruction.operands;
  for (const Term& term : terms) {
    *operand++ = (term.scalar ? term.scalar : builder.constant(term.constant)).index;
  }
  return builder.add(instruction);
}

Scalar random_uniform(Scalar key) {
  return key.builder->add({.opcode = Opcode::random, .input = (*key.builder)[key].input});
}

}  // namespace plait

// Map commands: float32 goes to the vector interpreter, and int64 to a plain one here.
#include <algorithm>

#include "backend/cpu/processor.h"
#include "base/error.h"
#include "base/workers.h"

namespace plait {
namespace {

int64_t divide_rounding_down(int64_t a, int64_t b) {
  if (b == 0) fail(Fault::value, "expected a divisor other than zero");
  if (b == -1) return int64_t(-uint64_t(a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Integers wrap around, as NumPy's do.
int64_t integer_result(const Instruction& instruction, const int64_t* registers) {
  const int64_t a = registers[instruction.operands[0]], b = registers[instruction.operands[1]];
  switch (instruction.opcode) {
    case Opcode::constant:
      return int64_t(instruction.constant);
    case Opcode::add:
      return int64_t(uint64_t(a) + uint64_t(b));
    case Opcode::subtract:
      return int64_t(uint64_t(a) - uint64_t(b));
    case Opcode::multiply:
      return int64_t(uint64_t(a) * uint64_t(b));
    case Opcode::floor_divide:
      return divide_rounding_down(a, b);
    case Opcode::remainder:
      return int64_t(uint64_t(a) - uint64_t(divide_rounding_down(a, b)) * uint64_t(b));
    case Opcode::maximum:
      return std::max(a, b);
    case Opcode::minimum:
      return std::min(a, b);
    case Opcode::less:
      return a < b;
    case Opcode::less_equal:
      return a <= b;
    case Opcode::equal:
      return a == b;
    case Opcode::select:
      return a ? b : registers[instruction.operands[2]];
    default:
      fail(Fault::type, "expected float32 operands");
  }
}

void map_integers(const Map& command, const Map::Block& block, const Map::Argument* arguments) {
  const Expression& expression = *command.expression;
  int64_t registers[Expression::most_registers];
  registers[0] = 0;  // An instruction's unused operands name this one.
  for (size_t row = 0; row < block.rows; ++row) {
    for (size_t column = 0; column < block.width; ++column) {
      const auto with_element = [&](size_t number, auto use) {
        const Map::Argument& argument = arguments[number];
        const size_t at = row * argument.row_stride + (argument.repeated ? 0 : column);
        command.dtypes[number] == DType::int64 ? use(reinterpret_cast<int64_t*>(argument.data)[at])
                                               : use(reinterpret_cast<bool*>(argument.data)[at]);
      };
      for (const Instruction& instruction : expression.code) {
        if (instruction.opcode == Opcode::input) {
          with_element(instruction.input, [&](auto x) { registers[instruction.result] = x; });
        } else {
          registers[instruction.result] = integer_result(instruction, registers);
        }
      }
      for (size_t output = 0; output < expression.outputs.size(); ++output) {
        with_element(expression.inputs.size() + output,
                     [&](auto& y) { y = registers[expression.outputs[output]]; });
      }
    }
  }
}

bool map_floats(const Map& command, const Map::Block* blocks, size_t count,
                const Map::Argument* arguments) {
  const Expression& expression = *command.expression;
  return kernels().map({expression.code.data(), expression.code.size(), expression.outputs.data(),
                        expression.inputs.size(), expression.outputs.size(), command.wanted,
                        command.dtypes.data(), blocks, count, arguments},
                       scratch());
}

}  // namespace

void Processor::submit(const Map& command) {
  const size_t stride = command.arguments_per_block();
  if (command.domain == DType::int64) {
    for (size_t at = 0; at < command.blocks.size(); ++at) {
      map_integers(command, command.blocks[at], &command.arguments[at * stride]);
    }
    return;
  }
  if (!map_floats(command, command.blocks.data(), command.blocks.size(),
                  command.arguments.data())) {
    fail(Fault::value, "expected numbers that fit int64, got NaN, infinity or a larger one");
  }
}

}  // namespace plait

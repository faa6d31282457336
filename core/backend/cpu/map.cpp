// Map commands: float32 goes to the vector interpreter, and int64 to a plain one here.
#include <algorithm>

#include "backend/cpu/device.h"
#include "base/error.h"
#include "base/workers.h"

namespace plait {
namespace {

int64_t divide_rounding_down(int64_t a, int64_t b) {
  if (b == 0) refuse_zero_divisor();
  if (b == -1) return int64_t(-uint64_t(a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0) refuse_integer_power();
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 && __builtin_mul_overflow(result, base, &result)) refuse_integer_power();
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) refuse_integer_power();
  }
  return result;
}

// Sums and products wrap around, as NumPy's do.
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
    case Opcode::power:
      return integer_power(a, b);
    case Opcode::floor:
      return a;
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

// Threads take whole blocks, or parts of the one block, if nothing is added to and so can collide.
bool map_floats_on_threads(const Map& command) {
  // What an instruction costs for one element, in multiply-adds.
  constexpr size_t work_per_instruction = 8;
  const size_t count = command.blocks.size(), stride = command.arguments_per_block();
  const Map::Block first = command.blocks[0];
  const size_t work =
      count * first.rows * first.width * command.expression->code.size() * work_per_instruction;
  const size_t threads = threads_for(work);
  if (threads == 1 || std::ranges::any_of(command.arguments,
                                          [](const Map::Argument& a) { return a.data && a.add; })) {
    return map_floats(command, command.blocks.data(), count, command.arguments.data());
  }
  std::atomic<bool> fits = true;
  run_tasks(threads, threads, [&](size_t task) {
    const auto edge = [&](size_t length, size_t part) { return length * (task + part) / threads; };
    if (count > 1) {
      const size_t begin = edge(count, 0);
      if (!map_floats(command, command.blocks.data() + begin, edge(count, 1) - begin,
                      command.arguments.data() + begin * stride))
        fits = false;
      return;
    }
    const bool by_rows = first.rows > 1;
    uint32_t Map::Block::* length = by_rows ? &Map::Block::rows : &Map::Block::width;
    const size_t begin = edge(first.*length, 0);
    Map::Block part = first;
    part.*length = uint32_t(edge(first.*length, 1) - begin);
    part.position += begin * (by_rows ? first.position_stride : 1);
    std::array<Map::Argument, 2 * Expression::most_outputs> arguments;
    for (size_t k = 0; k < stride; ++k) {
      Map::Argument& argument = arguments[k] = command.arguments[k];
      const size_t step = by_rows ? argument.row_stride : !argument.repeated;
      if (argument.data) argument.data += begin * step * item_size(command.dtypes[k]);
    }
    if (!map_floats(command, &part, 1, arguments.data())) fits = false;
  });
  return fits;
}

}  // namespace

void CpuDevice::submit(const LstmCells& command) {
  // What one element of a cell costs, in multiply-adds.
  constexpr size_t work_per_element = 128;
  const std::vector<LstmCells::Row>& rows = command.rows;
  // Gradients may collide, and so are added on one thread.
  const size_t work =
      command.backward || rows.empty() ? 0 : rows.size() * rows[0].width * work_per_element;
  share_range(rows.size(), work, [&](size_t begin, size_t end) {
    kernels().lstm_cells(rows.data() + begin, end - begin, command.backward);
  });
}

void CpuDevice::submit(const Map& command) {
  const size_t stride = command.arguments_per_block();
  if (command.domain == DType::int64) {
    for (size_t at = 0; at < command.blocks.size(); ++at) {
      map_integers(command, command.blocks[at], &command.arguments[at * stride]);
    }
    return;
  }
  if (!command.blocks.empty() && !map_floats_on_threads(command)) {
    refuse_conversion_to_int64();
  }
}

}  // namespace plait

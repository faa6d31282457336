#include "backend/cuda/expressions.h"

#include <bit>
#include <sstream>

#include "base/error.h"

namespace plait::cuda {
namespace {

static_assert(ScalarExpression::most_registers == MapStep::most_registers);

// In blocks. A launch counts for some, since its time matters even when it has few.
constexpr size_t work_of_a_launch = 256, work_before_compiling = 1 << 15;

void append_bytes(std::string& key, const auto& values) {
  key.append(reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes());
}

std::string source_of(const Map& command, const MapCode& code) {
  std::ostringstream out;
  const auto argument = [&](size_t number) {
    out << number << ", Stored(" << int(command.dtypes[number]) << ")";
  };
  size_t variable_in[MapStep::most_registers];
  for (size_t at = 0; at < code.steps.size(); ++at) {
    const MapStep& step = code.steps[at];
    out << "const float v" << at << " = ";
    if (step.opcode == Opcode::input) {
      out << "e.load<float>(", argument(step.input);
    } else if (step.opcode == Opcode::constant) {
      out << "__int_as_float(" << std::bit_cast<int>(step.constant);
    } else if (step.opcode == Opcode::random) {
      out << "e.random(" << int(step.input);
    } else {
      out << "e.compute(Opcode(" << int(step.opcode) << ")";
      for (size_t k = 0; k < operand_count(step.opcode); ++k)
        out << ", v" << variable_in[step.operands[k]];
    }
    out << ");\n";
    variable_in[step.result] = at;
  }
  for (size_t output = 0; output < code.output_registers.size(); ++output) {
    if (!(command.wanted >> output & 1)) continue;
    out << "e.store(", argument(command.expression->inputs.size() + output);
    out << ", v" << variable_in[code.output_registers[output]] << ");\n";
  }
  return out.str();
}

}  // namespace

MapCode::MapCode(const Map& command)
    : output_registers(command.expression->outputs.begin(), command.expression->outputs.end()) {
  for (const Instruction& instruction : command.expression->code) {
    if (!(instruction.needed_by & command.wanted)) continue;
    MapStep& step = steps.emplace_back();
    step.opcode = instruction.opcode, step.constant = instruction.constant;
    step.result = uint8_t(instruction.result), step.input = uint8_t(instruction.input);
    for (size_t k = 0; k < operand_count(step.opcode); ++k)
      step.operands[k] = uint8_t(instruction.operands[k]);
  }
}

Kernel CompiledExpressions::find(const Context& context, const Map& command, const MapCode& code,
                                 size_t blocks) {
  std::string key = std::to_string(command.wanted) + ' ' + std::to_string(code.steps.size()) + ' ' +
                    std::to_string(command.dtypes.size()) + ' ';
  append_bytes(key, code.steps), append_bytes(key, command.dtypes),
      append_bytes(key, code.output_registers);
  std::lock_guard lock(mutex_);
  Entry& entry = entries_[key];
  const bool was_tried = entry.work >= work_before_compiling;
  entry.work += work_of_a_launch + blocks;
  if (was_tried || entry.work < work_before_compiling) return entry.kernel;
  try {
    entry.kernel = context.compile_map(source_of(command, code));
  } catch (const Error& error) {
    if (error.fault != Fault::memory) throw;  // On a full card it stays interpreted.
  }
  return entry.kernel;
}

}  // namespace plait::cuda

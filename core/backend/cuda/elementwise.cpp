// Map and Update commands.
#include "backend/cuda/additions.h"
#include "backend/cuda/device.h"

namespace plait::cuda {
namespace {

// Sends outputs that collide, with each other or with themselves, to scratch memory. Gives the
// additions that then take them to their places.
Additions divert_outputs(const Map& command, std::vector<MapArgument>& arguments,
                         CudaDevice::Turn& turn) {
  const size_t stride = command.arguments_per_block(), inputs = command.expression->inputs.size();
  std::vector<Write> writes;
  std::vector<size_t> outputs;
  for (size_t at = 0; at < arguments.size(); ++at) {
    const MapArgument& argument = arguments[at];
    const Map::Block& block = command.blocks[at / stride];
    if (at % stride < inputs || !argument.data || argument.stored != Stored::float32 ||
        block.rows == 0 || block.width == 0)
      continue;
    const size_t reach =
        size_t(block.rows - 1) * argument.row_stride + (argument.repeated ? 1 : block.width);
    writes.emplace_back(argument.data, reach * sizeof(float), argument.add || argument.repeated);
    outputs.push_back(at);
  }
  const std::vector<bool> collides = find_collisions(writes);
  Additions additions;
  for (size_t k = 0; k < outputs.size(); ++k) {
    MapArgument& argument = arguments[outputs[k]];
    const Map::Block& block = command.blocks[outputs[k] / stride];
    if (!collides[k] && !argument.repeated && (argument.row_stride > 0 || block.rows == 1))
      continue;
    float* whole = turn.scratch(size_t(block.rows) * block.width);
    additions.add({reinterpret_cast<std::byte*>(whole),
                   static_cast<std::byte*>(argument.data),
                   block.rows,
                   block.width,
                   {block.width, 1},
                   {argument.row_stride, !argument.repeated},
                   writes[k].adds});
    argument = {whole, block.width, Stored::float32, false, false};
  }
  return additions;
}

bool can_complain(const Map& command) {
  const ScalarExpression& expression = *command.expression;
  if (command.domain == DType::float32) return command.dtypes.back() == DType::int64;
  return std::ranges::any_of(expression.code, [](const Instruction& instruction) {
    return instruction.opcode == Opcode::floor_divide || instruction.opcode == Opcode::remainder;
  });
}

}  // namespace

void CudaDevice::submit(const Map& command) {
  Turn turn(*this);
  Stream& stream = turn.stream;
  std::vector<MapItem> items;
  std::vector<Task> tasks;
  for (const auto [rows, width, position, position_stride] : command.blocks) {
    add_tasks(tasks, {u32(items.size()), 1}, {size_t(rows) * width, block_span});
    items.push_back({rows, width, position, position_stride});
  }
  if (tasks.empty()) return;
  std::vector<MapArgument> arguments;
  arguments.reserve(command.arguments.size());
  for (const Map::Argument& argument : command.arguments) {
    const DType dtype = command.dtypes[arguments.size() % command.dtypes.size()];
    arguments.push_back(
        {argument.data, argument.row_stride, stored_as(dtype), argument.repeated, argument.add});
  }
  const Additions additions = divert_outputs(command, arguments, turn);

  const MapCode code(command);
  const bool floats = command.domain == DType::float32;
  Kernel kernel = floats ? expressions_.find(context_, command, code, tasks.size()) : nullptr;
  MapWork work{{stream.stage(items), stream.stage(tasks), stream.complaint()},
               stream.stage(arguments),
               u32(command.expression->inputs.size()),
               u32(code.output_registers.size())};
  if (!kernel) {
    kernel = floats ? context_.kernels.map_floats : context_.kernels.map_integers;
    work.steps = stream.stage(code.steps), work.step_count = u32(code.steps.size());
    work.output_registers = stream.stage(code.output_registers);
  }
  stream.launch(kernel, tasks.size(), work);
  additions.submit(stream);
  if (can_complain(command)) stream.wait();
}

// It takes no memory, so a step that has begun to change weights cannot run out.
void CudaDevice::submit(const Update& command) {
  const Update::Run& run = command.run;
  const size_t count = run.count * (command.by_rows ? command.rows.size() : 1);
  const UpdateWork work{run.weights,
                        run.gradient,
                        run.updated,
                        {run.state[0], run.state[1], run.state[2]},
                        command.by_rows ? command.rows.data() : nullptr,
                        u32(count),
                        u32(run.count),
                        Rule(command.rule),
                        settings_of(command.coefficients)};
  Turn(*this).stream.update(work);
  publish();
}

}  // namespace plait::cuda

// Map and Update commands.
#include "backend/cuda/additions.h"

namespace plait::cuda {
namespace {

// A command's own tables go to the card as they are.
static_assert(sizeof(MapItem) == sizeof(Map::Block) && sizeof(Stored) == sizeof(DType) &&
              sizeof(MapArgument) == sizeof(Map::Argument) &&
              offsetof(MapArgument, repeated) == offsetof(Map::Argument, repeated) &&
              offsetof(MapArgument, add) == offsetof(Map::Argument, add));

// The arguments that are outputs which collide, with each other or with themselves.
std::vector<uint32_t> colliding_outputs(const Map& command, Footprint& footprint) {
  const size_t stride = command.arguments_per_block(), inputs = command.expression->inputs.size();
  const auto for_each_output = [&](auto visit) {
    size_t first = 0;
    for (const Map::Block& block : command.blocks) {
      for (size_t k = inputs; k < stride && block.rows > 0 && block.width > 0; ++k) {
        const Map::Argument& output = command.arguments[first + k];
        if (!output.data || command.dtypes[k] != DType::float32) continue;
        const bool sums = output.repeated || (output.row_stride == 0 && block.rows > 1);
        visit(u32(first + k), block, output, sums);
      }
      first += stride;
    }
  };
  std::vector<uint32_t> colliding, outputs;
  bool any_adds = false, are_apart = true;
  for_each_output([&](u32 at, const Map::Block&, const Map::Argument& output, bool sums) {
    any_adds |= output.add || sums;
    if (sums) colliding.push_back(at);
  });
  if (!any_adds) return colliding;
  for_each_output([&](u32, const Map::Block& block, const Map::Argument& output, bool) {
    const size_t reach = size_t(block.rows - 1) * output.row_stride + block.width;
    are_apart = are_apart && footprint.claim(output.data, reach * sizeof(float));
  });
  if (are_apart) return colliding;
  std::vector<Write> writes;
  writes.reserve(command.blocks.size() * (stride - inputs)), outputs.reserve(writes.capacity());
  for_each_output([&](u32 at, const Map::Block& block, const Map::Argument& output, bool sums) {
    writes.push_back(Write::of_rows(output.data, block.rows, output.repeated ? 1 : block.width,
                                    output.row_stride, output.add || sums));
    outputs.push_back(at);
  });
  for (uint32_t write : find_collisions(writes)) colliding.push_back(outputs[write]);
  std::ranges::sort(colliding);
  colliding.erase(std::unique(colliding.begin(), colliding.end()), colliding.end());
  return colliding;
}

// Outputs that collide go to scratch memory, and `additions` then take them to their places.
const Map::Argument* stage_arguments(const Map& command, CudaDevice::Turn& turn,
                                     Additions& additions) {
  const std::vector<uint32_t> colliding = colliding_outputs(command, turn.stream.new_footprint());
  if (colliding.empty()) return turn.stream.stage(command.arguments);
  List<Map::Argument> arguments = command.arguments;
  for (uint32_t at : colliding) {
    Map::Argument& output = arguments[at];
    const Map::Block& block = command.blocks[at / command.arguments_per_block()];
    auto* whole = reinterpret_cast<std::byte*>(turn.scratch(size_t(block.rows) * block.width));
    additions.add({whole,
                   output.data,
                   block.rows,
                   block.width,
                   {block.width, 1},
                   {output.row_stride, !output.repeated},
                   output.add || output.repeated});
    output = {whole, block.width, false, false};
  }
  return turn.stream.stage(arguments);
}

bool can_complain(const Map& command) {
  const ScalarExpression& expression = *command.expression;
  if (command.domain == DType::float32) return command.dtypes.back() == DType::int64;
  return std::ranges::any_of(expression.code, [](const Instruction& instruction) {
    return instruction.opcode == Opcode::power || instruction.opcode == Opcode::floor_divide ||
           instruction.opcode == Opcode::remainder;
  });
}

}  // namespace

void CudaDevice::submit(const Map& command) {
  Turn turn(*this);
  Stream& stream = turn.stream;
  Tasks tasks;
  for (const Map::Block& block : command.blocks) {
    tasks.add(blocks_for(size_t(block.rows) * block.width, block_span));
  }
  if (tasks.blocks() == 0) return;
  Additions additions(turn);

  const MapCode code(command);
  const bool floats = command.domain == DType::float32;
  Kernel kernel = floats ? expressions_.find(context_, command, code, tasks.blocks()) : nullptr;
  MapWork work{tasks.stage(stream, reinterpret_cast<const MapItem*>(stream.stage(command.blocks))),
               reinterpret_cast<const MapArgument*>(stage_arguments(command, turn, additions)),
               u32(command.expression->inputs.size()), u32(code.output_registers.size())};
  if (!kernel) {
    kernel = floats ? context_.kernels.map_floats : context_.kernels.map_integers;
    work.stored = reinterpret_cast<const Stored*>(stream.stage(command.dtypes));
    work.steps = stream.stage(code.steps), work.step_count = u32(code.steps.size());
    work.output_registers = stream.stage(code.output_registers);
  }
  stream.launch(kernel, tasks.blocks(), work);
  additions.submit();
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

// Commands that work on single elements, shared among threads: Map and LstmCells.
#include <algorithm>

#include "backend/cpu/device.h"
#include "base/error.h"
#include "base/workers.h"

namespace plait {
namespace {

MapTask task_for(const Map& command, const Map::Block* blocks, size_t count,
                 const Map::Argument* arguments) {
  const ScalarExpression& expression = *command.expression;
  return {expression.code.data(),
          expression.code.size(),
          expression.outputs.data(),
          expression.inputs.size(),
          expression.outputs.size(),
          command.wanted,
          command.dtypes.data(),
          blocks,
          count,
          arguments};
}

bool map_floats(const Map& command, const Map::Block* blocks, size_t count,
                const Map::Argument* arguments) {
  return kernels().map(task_for(command, blocks, count, arguments), scratch());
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
    std::array<Map::Argument, 2 * ScalarExpression::most_outputs> arguments;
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

void refuse_integer_operands() { fail(Fault::type, "expected float32 operands"); }

void CpuDevice::submit(const LstmCells& command) {
  // What one element of a cell costs, in multiply-adds.
  constexpr size_t work_per_element = 128;
  const std::span<const LstmCells::Cell> cells = command.cells;
  // Gradients may collide, and so are added on one thread.
  const size_t work = command.backward ? 0 : cells.size() * cells[0].size * work_per_element;
  if (cells.size() == 1) {
    return share_range(cells[0].size / cells[0].width, work, [&](size_t begin, size_t end) {
      kernels().lstm_cells(cells.data(), 1, command.backward, begin, end);
    });
  }
  share_range(cells.size(), work, [&](size_t begin, size_t end) {
    kernels().lstm_cells(cells.data() + begin, end - begin, command.backward, 0, UINT32_MAX);
  });
}

void CpuDevice::submit(const Map& command) {
  if (command.domain == DType::int64) {
    kernels().map_integers(
        task_for(command, command.blocks.data(), command.blocks.size(), command.arguments.data()),
        scratch());
  } else if (!command.blocks.empty() && !map_floats_on_threads(command)) {
    refuse_conversion_to_int64();
  }
}

}  // namespace plait

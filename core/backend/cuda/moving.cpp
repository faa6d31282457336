// Copy, Sum and Gather commands.
#include "backend/cuda/additions.h"
#include "backend/narrow_matrix.h"

namespace plait::cuda {
namespace {

static_assert(NarrowLayout::header_bytes == Pool::alignment &&
              NarrowLayout::panel_columns == NarrowMatrix::panel_columns &&
              NarrowLayout::cache_line_words == NarrowMatrix::cache_line_words &&
              offsetof(NarrowMatrix::Header, transposed) == 0);

// A thread scatters a whole line. With few lines, stretches of the indices go to copies of `whole`
// in scratch memory, which are then summed. This gives how many copies are worth their memory.
size_t stretches_for(const Gather::Item& item, size_t item_count) {
  constexpr size_t least_indices = 64, most_floats = 1 << 22, floats_per_index = 16;
  const size_t lines = item_count * item.extents.outer * item.extents.inner;
  const size_t length = item.extents.length;
  if (item.count < 4 * least_indices || lines * length == 0) return 1;
  return std::max<size_t>(
      1, std::min({item.count / least_indices, floats_per_index * item.count / length,
                   enough_threads / lines, most_floats / (lines * length)}));
}

}  // namespace

void CudaDevice::submit(const Copy& command) {
  Turn turn(*this);
  Additions additions(turn, command.blocks.size(), command.dtype);
  for (const Copy::Block& block : command.blocks) additions.add(block);
  additions.submit();
}

void CudaDevice::submit(const Sum& command) {
  Turn turn(*this);
  Additions additions(turn, command.items.size());
  const float* const* term = command.terms.data();
  for (const Sum::Item& item : command.items) {
    additions.add_destination(item.total.data, 1, u32(item.width), {0, 1}, !item.total.overwrite);
    for (size_t k = 0; k < item.count; ++k) additions.add_row(*term++);
  }
  additions.submit();
}

void CudaDevice::submit(const Gather& command) {
  Turn turn(*this);
  Launches<GatherItem> launches(command.items.size());
  Additions copies(turn);
  for (const Gather::Item& item : command.items) {
    const auto [outer, length, inner] = item.extents;
    GatherItem lowered{item.whole,
                       item.picked,
                       item.indices,
                       u32(item.count),
                       narrowed(item.extents),
                       stored_as(command.dtype),
                       item.wraps,
                       item.by_element,
                       item.storage == Storage::bfloat16};
    if (!command.scatter) {
      launches.add(lowered, blocks_for(outer * item.count * inner, block_span));
      continue;
    }
    const size_t size = outer * length * inner;
    const u32 stretches = lowered.stretches =
        command.dtype == DType::float32 ? u32(stretches_for(item, command.items.size())) : 1;
    if (stretches > 1) {
      lowered.whole = turn.scratch(stretches * size);
      turn.stream.fill(lowered.whole, nullptr, stretches * size * sizeof(float));
      copies.add_destination(item.whole, 1, u32(size), {0, 1}, true);
      copies.add_addend({lowered.whole, 0, 1, i64(size), stretches});
    }
    launches.add(lowered, blocks_for(stretches * outer * inner, threads),
                 {lowered.whole, size * item_size(command.dtype), true, {u32(outer), u32(inner)}});
  }
  launches.submit(turn.stream,
                  command.scatter ? context_.kernels.scatter : context_.kernels.gather);
  copies.submit();
  // A table is locked only while this command is submitted, and then a step may change it.
  if (!command.scatter) publish();
}

}  // namespace plait::cuda

// Copy, Sum and Gather commands.
#include "backend/cuda/additions.h"
#include "backend/cuda/device.h"

namespace plait::cuda {

void CudaDevice::submit(const Copy& command) {
  Additions additions(command.dtype);
  for (const Copy::Block& block : command.blocks) additions.add(block);
  additions.submit(Turn(*this).stream);
}

void CudaDevice::submit(const Sum& command) {
  Additions additions;
  const float* const* term = command.terms.data();
  for (const Sum::Item& item : command.items) {
    additions.add_destination(item.total.data, 1, u32(item.width), {0, 1}, !item.total.overwrite);
    for (size_t k = 0; k < item.count; ++k) additions.add_addend({*term++, 0, 1, 0, 1});
  }
  additions.submit(Turn(*this).stream);
}

void CudaDevice::submit(const Gather& command) {
  Launches<GatherItem> launches;
  for (const Gather::Item& item : command.items) {
    const auto [outer, length, inner] = item.extents;
    const GatherItem lowered{item.whole,
                             item.picked,
                             item.indices,
                             u32(item.count),
                             narrowed(item.extents),
                             stored_as(command.dtype),
                             item.wraps,
                             item.by_element};
    if (command.scatter) {
      launches.add(lowered, {outer * inner, threads},
                   {item.whole,
                    outer * length * inner * item_size(command.dtype),
                    true,
                    {int64_t(outer), int64_t(inner)}});
    } else {
      launches.add(lowered, {outer * item.count * inner, block_span});
    }
  }
  launches.submit(Turn(*this).stream,
                  command.scatter ? context_.kernels.scatter : context_.kernels.gather);
  // A table is locked only while this command is submitted, and then a step may change it.
  if (!command.scatter) publish();
}

}  // namespace plait::cuda

// Commands that move elements: Copy and Gather.
#include <cstring>

#include "backend/cpu/device.h"

namespace plait {
namespace {

template <class T>
void copy_elements(const Copy::Block& block) {
  for (int64_t row = 0; row < block.rows; ++row) {
    const T* from = reinterpret_cast<const T*>(block.from) + row * block.from_strides.row;
    T* to = reinterpret_cast<T*>(block.to) + row * block.to_strides.row;
    const int64_t from_step = block.from_strides.element, to_step = block.to_strides.element;
    for (int64_t k = 0, width = block.width; k < width; ++k) {
      if constexpr (std::is_same_v<T, float>) {
        to[k * to_step] = block.add ? to[k * to_step] + from[k * from_step] : from[k * from_step];
      } else {
        to[k * to_step] = from[k * from_step];
      }
    }
  }
}

void copy_floats(const Copy::Block& block, const Kernels& kernel) {
  const auto* from = reinterpret_cast<const float*>(block.from);
  const Destination to{reinterpret_cast<float*>(block.to), !block.add};
  const auto [from_stride, from_step] = block.from_strides;
  const auto [to_stride, to_step] = block.to_strides;
  if (from_step == 1 && to_step == 1) {
    if (block.rows == 1) return kernel.copy_or_add(from, to, block.width);
    if (to_stride == 0) {
      return kernel.sum_rows({nullptr, from, from_stride, block.rows}, block.width, to);
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      kernel.copy_or_add(from + row * from_stride, {to.data + row * to_stride, to.overwrite},
                         block.width);
    }
  } else if (from_step == 1 && to_step == 0) {
    double total = 0;
    for (int64_t row = 0; row < block.rows; ++row) {
      total += kernel.sum(from + row * from_stride, block.width);
      if (to_stride == 0 && row + 1 < block.rows) continue;
      to.data[row * to_stride] += float(total);
      total = 0;
    }
  } else if (from_stride == 1 && to_step == 1 && to_stride >= block.width) {
    kernel.transpose(from, from_step, to, to_stride, block.width, block.rows);
  } else if (from_step == 1 && to_stride == 1 && to_step >= block.rows) {
    kernel.transpose(from, from_stride, to, to_step, block.rows, block.width);
  } else {
    copy_elements<float>(block);
  }
}

}  // namespace

void CpuDevice::zero(void* to, size_t bytes) { std::memset(to, 0, bytes); }

void CpuDevice::copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void CpuDevice::submit(const Copy& command) {
  const Kernels& kernel = kernels();
  for (const Copy::Block& block : command.blocks) {
    if (command.dtype == DType::float32) {
      copy_floats(block, kernel);
    } else {
      command.dtype == DType::int64 ? copy_elements<int64_t>(block) : copy_elements<bool>(block);
    }
  }
}

void CpuDevice::submit(const Gather& command) {
  const Kernels& kernel = kernels();
  for (const Gather::Item& item : command.items) {
    if (item.storage != Storage::plain) {
      decode_rows(item);
      continue;
    }
    const auto [outer, length, inner] = item.extents;
    const size_t bytes = inner * item_size(command.dtype);
    check_indices({item.indices, item.count}, length, item.wraps);
    std::byte* picked = item.picked;
    for (size_t group = 0; group < outer; ++group) {
      for (int64_t index : std::span(item.indices, item.count)) {
        std::byte* entry = item.whole + ((group + (index < 0)) * length + index) * bytes;
        if (!command.scatter) {
          std::memcpy(picked, entry, bytes);
        } else if (command.dtype == DType::float32) {
          kernel.copy_or_add(reinterpret_cast<float*>(picked), {reinterpret_cast<float*>(entry)},
                             inner);
        } else {
          auto* sums = reinterpret_cast<uint64_t*>(entry);
          for (size_t k = 0; k < inner; ++k) sums[k] += reinterpret_cast<uint64_t*>(picked)[k];
        }
        picked += bytes;
      }
    }
  }
}

}  // namespace plait

// Commands that move elements: Copy and Gather.
#include <algorithm>
#include <cstring>

#include "backend/cpu/device.h"

namespace plait {
namespace {

// Integers and bools are only ever copied, and never added.
template <class T>
void copy_elements(const Copy::Block& block) {
  const int64_t from_step = block.from_strides.element, to_step = block.to_strides.element;
  for (int64_t row = 0, width = block.width; row < block.rows; ++row) {
    const T* from = reinterpret_cast<const T*>(block.from) + row * block.from_strides.row;
    T* to = reinterpret_cast<T*>(block.to) + row * block.to_strides.row;
    if (from_step == 1 && to_step == 1) {
      std::copy_n(from, width, to);
    } else {
      for (int64_t k = 0; k < width; ++k) to[k * to_step] = from[k * from_step];
    }
  }
}

// Calls move(an entry's place in `whole`, its place in `picked`) for each index in turn.
[[gnu::always_inline]] inline void for_each_index(const Gather::Item& item, size_t entry_bytes,
                                                  auto move) {
  const size_t length = item.extents.length, inner = item.extents.inner, count = item.count;
  const int64_t* indices = item.indices;
  const auto place_of = [=, wraps = item.wraps](size_t at) {
    const auto place = size_t(indices[at]);
    if (place < length) [[likely]]
      return place;
    if (!wraps || place + length >= length) check_indices({indices + at, 1}, length, wraps);
    return place + length;
  };
  // No entry would check them.
  if (item.extents.outer == 0 && !item.by_element)
    check_indices({indices, count}, length, item.wraps);
  for (size_t group = 0, at = 0; group < item.extents.outer; ++group) {
    const size_t start = group * length * inner;
    if (inner == 1) {
      const size_t first = item.by_element ? at : 0;
      // The next group will be read out of order, which the processor cannot foresee.
      for (size_t k = 0; count > length / 8 && k < length; k += 16) {
        __builtin_prefetch(item.whole + (start + length + k) * entry_bytes);
      }
      for (size_t k = 0; k < count; ++k) move(start + place_of(first + k), at + k);
      at += count;
    } else if (item.by_element) {
      for (size_t k = 0; k < count; ++k) {
        for (size_t j = 0; j < inner; ++j, ++at) move(start + place_of(at) * inner + j, at);
      }
    } else {
      for (size_t k = 0; k < count; ++k, at += inner) move(start + place_of(k) * inner, at);
    }
  }
}

template <class T>
void gather(const Gather::Item& item, bool scatter) {
  T *whole = reinterpret_cast<T*>(item.whole), *picked = reinterpret_cast<T*>(item.picked);
  const size_t width = item.by_element ? 1 : item.extents.inner;
  if (width == 1) {
    return scatter ? for_each_index(item, sizeof(T),
                                    [=](size_t entry, size_t at) { whole[entry] += picked[at]; })
                   : for_each_index(item, sizeof(T),
                                    [=](size_t entry, size_t at) { picked[at] = whole[entry]; });
  }
  for_each_index(item, sizeof(T), [=, &kernel = kernels()](size_t entry, size_t at) {
    if (!scatter) {
      std::copy_n(whole + entry, width, picked + at);
    } else if constexpr (std::is_same_v<T, float>) {
      kernel.copy_or_add(picked + at, {whole + entry}, width);
    } else {
      for (size_t k = 0; k < width; ++k) whole[entry + k] += picked[at + k];
    }
  });
}

}  // namespace

void CpuDevice::zero(void* to, size_t bytes) { std::memset(to, 0, bytes); }

void CpuDevice::copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void CpuDevice::submit(const Copy& command) {
  if (command.dtype == DType::float32) {
    return kernels().copy(command.blocks.data(), command.blocks.size());
  }
  for (const Copy::Block& block : command.blocks) {
    command.dtype == DType::int64 ? copy_elements<int64_t>(block) : copy_elements<bool>(block);
  }
}

void CpuDevice::submit(const Gather& command) {
  for (const Gather::Item& item : command.items) {
    if (item.storage != Storage::plain) {
      decode_rows(item);
    } else if (command.dtype == DType::float32) {
      gather<float>(item, command.scatter);
    } else {
      // Unsigned integers wrap around, as NumPy's do.
      (command.dtype == DType::int64 ? gather<uint64_t> : gather<uint8_t>)(item, command.scatter);
    }
  }
}

}  // namespace plait

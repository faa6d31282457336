// A command's entries take effect as if in order, but a kernel's blocks run in any order. So the
// host finds the entries that write to the same place, and kernels need no atomic additions, whose
// rounding would differ from run to run.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

namespace plait::cuda {

// Where one entry writes.
struct Write {
  // If its step is 1, it tells which floats of the range are written.
  struct Layout {
    uint32_t rows, width;
    int64_t row_stride, step;

    auto operator<=>(const Layout&) const = default;
  };

  Write(const void* first, size_t bytes, bool adds, Layout layout = {})
      : start(uintptr_t(first)), end(start + bytes), layout(layout), adds(adds) {}
  // Of floats. There must be a row.
  static Write of_rows(const void* first, uint32_t rows, uint32_t width, size_t stride, bool adds) {
    const size_t reach = (rows - 1) * stride + width;
    return {first, reach * sizeof(float), adds, {rows, width, int64_t(stride), 1}};
  }

  uintptr_t start, end;
  // Entries with equal ranges and layouts write the same elements, from the same threads.
  Layout layout;
  bool adds;
};

// Entries that write the very same elements form a chain, which each thread runs in order. Chains
// that overlap in any other way go to different waves, and each wave is a launch.
struct Waves {
  struct Chain {
    uint32_t first, count;  // In `order`.
  };

  explicit Waves(std::span<const Write> writes);

  std::vector<uint32_t> order;
  std::vector<std::vector<Chain>> waves;
};

// The entries that may share an element with another, in order.
std::vector<uint32_t> find_collisions(std::span<const Write> writes);

}  // namespace plait::cuda

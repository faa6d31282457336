#pragma once

#include "backend/cpu/kernels/product/packing.h"

namespace plait {
namespace {

// Memory that a product will need soon. The kernel fetches it a piece at a time between its
// multiplications, because the processor cannot foresee scattered rows, and a burst would stall.
class Prefetcher {
 public:
  void clear() { count_ = 0; }

  // What is added last is fetched first.
  void add(const float* from, size_t floats) {
    for (size_t pieces = (floats + piece_floats - 1) / piece_floats;
         pieces-- > 0 && count_ < capacity;) {
      pieces_[count_++] = from + pieces * piece_floats;
    }
  }

  void add(const Matrix& matrix, Window block) {
    const size_t depth = block.bottom - block.top, width = block.right - block.left;
    if (matrix.layout == Matrix::packed) {
      for (size_t panel = (width + panel_width - 1) / panel_width; panel-- > 0;) {
        const size_t left = block.left + panel * panel_width;
        add(matrix.data + left * matrix.inner + block.top * panel_width, depth * panel_width);
      }
    } else if (matrix.layout == Matrix::transposed) {
      for (size_t column = block.right; column-- > block.left;) {
        add(matrix.data + column * matrix.stride + block.top, depth);
      }
    } else {
      for (size_t row = block.bottom; row-- > block.top;)
        add(row_of(matrix, row) + block.left, width);
    }
  }

  // Spreads what has been added over that many steps of the kernel, if memory can keep up.
  void spread_over(size_t steps) {
    const size_t even = steps / (count_ + 1);
    steps_per_fetch = even < fewest_steps ? fewest_steps : min(even, most_steps);
  }

  PLAIT_INLINE bool fetch_next() {
    if (count_ == 0) return false;
    const float* piece = pieces_[--count_];
#pragma GCC unroll 8
    for (size_t at = 0; at < piece_floats; at += line_floats) __builtin_prefetch(piece + at, 0, 2);
    return true;
  }

  size_t steps_per_fetch = most_steps;

 private:
  static constexpr size_t fewest_steps = 6, most_steps = 24;
  static constexpr size_t piece_floats = 8 * line_floats;
  static constexpr size_t capacity = 640;

  const float* pieces_[capacity];
  size_t count_ = 0;
};

}  // namespace
}  // namespace plait

// Rounding to bfloat16, and reading weights that are stored in it.
#pragma once

#include "backend/cuda/kernels/block.h"

namespace plait::cuda {

// Ties go to even, as on the CPU.
inline float nearest_bfloat16(float x) {
  const u32 bits = u32(__float_as_int(x));
  return x == x ? __int_as_float(int((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000)) : x;
}

// An array in the layout of backend/narrow_matrix.h, or with `flipped` its transpose, of the given
// shape.
struct NarrowView {
  NarrowView() = default;
  NarrowView(const void* array, u32 rows, u32 columns, bool flipped)
      : words(static_cast<const int*>(array) + NarrowLayout::header_bytes / sizeof(int)),
        transposed(flipped != *static_cast<const bool*>(array)),
        lines(((transposed ? columns : rows) + 1) / 2),
        width(transposed ? rows : columns) {}

  // These two take a row and a column of the matrix as it lies.
  __forceinline__ int word(u32 i, u32 j) const {
    constexpr u32 panel = NarrowLayout::panel_columns, unit = NarrowLayout::cache_line_words;
    const u32 first = j - j % panel;
    const u32 stride = smaller(panel, (width - first + unit - 1) / unit * unit);
    return words[u64(first) * lines + u64(i / 2) * stride + j % panel];
  }
  static float half(u32 word, u32 i) {
    return __int_as_float(int(i % 2 ? word & 0xffff0000 : word << 16));
  }

  float at(u32 row, u32 column) const {
    return transposed ? half(word(column, row), column) : half(word(row, column), row);
  }

  const int* words;
  bool transposed;  // Whether this view is the transpose of the matrix as it lies.
  u32 lines, width;
};

}  // namespace plait::cuda

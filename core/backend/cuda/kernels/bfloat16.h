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
  NarrowView(const void* array, u32 rows, u32 columns, bool flipped)
      : halves(static_cast<const unsigned short*>(array) + NarrowLayout::header_bytes / 2),
        transposed(flipped != *static_cast<const bool*>(array)),
        lines(((transposed ? columns : rows) + 1) / 2),
        width(transposed ? rows : columns) {}

  __forceinline__ float at(u32 row, u32 column) const {
    constexpr u32 panel = NarrowLayout::panel_columns, unit = NarrowLayout::cache_line_words;
    const u32 i = transposed ? column : row, j = transposed ? row : column, first = j - j % panel;
    const u32 stride = smaller(panel, (width - first + unit - 1) / unit * unit);
    const u64 word = u64(first) * lines + u64(i / 2) * stride + j % panel;
    return __int_as_float(int(u32(halves[2 * word + i % 2]) << 16));
  }

  const unsigned short* halves;
  bool transposed;  // Whether neighbours in memory are neighbours down a column of this view.
  u32 lines, width;
};

}  // namespace plait::cuda

// A few rows times a transposed matrix, as dot products, so that nothing has to be packed.
#pragma once

#include "kernels/simd.h"

namespace plait {
namespace {

constexpr size_t dot_columns = 4;

template <size_t rows>
PLAIT_INLINE void dot_tile(const Product& product, size_t top, size_t left, size_t width) {
  const size_t inner = product.right.inner;
  const float* row[rows];
  const float* column[dot_columns];
  for (size_t i = 0; i < rows; ++i) row[i] = product.left[top + i];
  for (size_t j = 0; j < dot_columns; ++j) {
    column[j] = product.right.data + (left + least(j, width - 1)) * inner;
  }
  Vec sums[rows][dot_columns] = {};
  sweep(inner, [&](auto span) __attribute__((always_inline)) {
    Vec x[rows];
#pragma GCC unroll 4
    for (size_t i = 0; i < rows; ++i) x[i] = span.load(row[i]);
#pragma GCC unroll 4
    for (size_t j = 0; j < dot_columns; ++j) {
      if (rows > 1) __builtin_prefetch(column[j] + span.at + dot_columns * inner);
      const Vec w = span.load(column[j]);
#pragma GCC unroll 4
      for (size_t i = 0; i < rows; ++i) sums[i][j] += x[i] * w;
    }
  });
#pragma GCC unroll 4
  for (size_t i = 0; i < rows; ++i) {
    Quad parts[4] = {fold(sums[i][0]), fold(sums[i][1]), fold(sums[i][2]), fold(sums[i][3])};
    transpose(parts);
    Quad dots = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    const float* addend = product.addend[top + i];
    float* out = product.out[top + i] + left;
    if (width == dot_columns) {
      Quad before{};
      if (addend) __builtin_memcpy(&before, addend + left, sizeof before);
      dots += before;
      __builtin_memcpy(out, &dots, sizeof dots);
    } else {
      for (size_t j = 0; j < width; ++j) out[j] = dots[j] + (addend ? addend[left + j] : 0);
    }
  }
}

void multiply_by_dots(const Product& product, Window window) {
  for (size_t left = window.left; left < window.right; left += dot_columns) {
    const size_t width = least(dot_columns, window.right - left);
    size_t top = window.top;
    for (; top + 3 <= window.bottom; top += 3) dot_tile<3>(product, top, left, width);
    if (window.bottom - top == 2) dot_tile<2>(product, top, left, width);
    if (window.bottom - top == 1) dot_tile<1>(product, top, left, width);
  }
}

}  // namespace
}  // namespace plait

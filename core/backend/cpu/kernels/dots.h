// A few rows times a transposed matrix, as dot products, so that nothing has to be packed.
#pragma once

#include "backend/cpu/kernels/simd.h"

namespace plait {
namespace {

constexpr size_t dot_columns = 4;

template <size_t rows>
PLAIT_INLINE void dot_products(const Gemm& product, size_t top, size_t left, size_t width,
                               size_t first, size_t inner, Quad (&dots)[rows]) {
  const size_t stride = product.right.stride;
  const float* row[rows];
  const float* column[dot_columns];
  for (size_t i = 0; i < rows; ++i) row[i] = product.left[top + i] + first;
  for (size_t j = 0; j < dot_columns; ++j) {
    column[j] = product.right.data + (left + min(j, width - 1)) * stride + first;
  }
  Vec sums[rows][dot_columns] = {};
  for_each_vector(inner, [&](auto vector) __attribute__((always_inline)) {
    Vec x[rows];
#pragma GCC unroll 4
    for (size_t i = 0; i < rows; ++i) x[i] = vector.load(row[i]);
#pragma GCC unroll 4
    for (size_t j = 0; j < dot_columns; ++j) {
      if (rows > 1) __builtin_prefetch(column[j] + vector.at + dot_columns * stride);
      const Vec w = vector.load(column[j]);
#pragma GCC unroll 4
      for (size_t i = 0; i < rows; ++i) sums[i][j] += x[i] * w;
    }
  });
#pragma GCC unroll 4
  for (size_t i = 0; i < rows; ++i) {
    Quad parts[4] = {fold(sums[i][0]), fold(sums[i][1]), fold(sums[i][2]), fold(sums[i][3])};
    transpose(parts);
    dots[i] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }
}

// Long sums are taken in pieces, whose totals add in doubles, so that rounding does not build up.
template <size_t rows>
[[gnu::noinline]] void long_dot_products(const Gemm& product, size_t top, size_t left, size_t width,
                                         Quad (&dots)[rows]) {
  using Doubles = double __attribute__((vector_size(32)));
  constexpr size_t piece = 64 * lanes;
  Doubles totals[rows] = {};
  for (size_t first = 0, inner = product.right.inner; first < inner; first += piece) {
    dot_products(product, top, left, width, first, min(piece, inner - first), dots);
    for (size_t i = 0; i < rows; ++i) totals[i] += __builtin_convertvector(dots[i], Doubles);
  }
  for (size_t i = 0; i < rows; ++i) dots[i] = __builtin_convertvector(totals[i], Quad);
}

template <size_t rows>
PLAIT_INLINE void dot_tile(const Gemm& product, size_t top, size_t left, size_t width) {
  Quad all_dots[rows];
  if (product.right.inner <= 256 * lanes) {
    dot_products(product, top, left, width, 0, product.right.inner, all_dots);
  } else {
    long_dot_products(product, top, left, width, all_dots);
  }
#pragma GCC unroll 4
  for (size_t i = 0; i < rows; ++i) {
    Quad dots = all_dots[i];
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

void multiply_by_dots(const Gemm& product, Window window) {
  for (size_t left = window.left; left < window.right; left += dot_columns) {
    const size_t width = min(dot_columns, window.right - left);
    size_t top = window.top;
    for (; top + 3 <= window.bottom; top += 3) dot_tile<3>(product, top, left, width);
    if (window.bottom - top == 2) dot_tile<2>(product, top, left, width);
    if (window.bottom - top == 1) dot_tile<1>(product, top, left, width);
  }
}

}  // namespace
}  // namespace plait

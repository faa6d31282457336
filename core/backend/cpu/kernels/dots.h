// A few rows times a transposed matrix, as dot products, so that nothing has to be packed.
#pragma once

#include "backend/cpu/kernels/simd.h"

namespace plait {
namespace {

// A tile's sums fill most of the registers: there are 32 with AVX-512, and otherwise 16.
constexpr size_t dot_rows = lanes == 16 ? 6 : 3, dot_columns = 4;
constexpr size_t longest_short_dot = 256 * lanes;

// Adds the lanes that are `distance` apart. The results from `a` and from `b` take turns.
template <size_t distance>
PLAIT_INLINE Vec add_pairs(Vec a, Vec b) {
  return shuffle<first_blocks<distance>>(a, b, each_lane) +
         shuffle<second_blocks<distance>>(a, b, each_lane);
}

PLAIT_INLINE Quad totals_of(const Vec (&sums)[4]) {
  return fold(add_pairs<2>(add_pairs<1>(sums[0], sums[1]), add_pairs<1>(sums[2], sums[3])));
}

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
    Vec w[dot_columns];
#pragma GCC unroll 4
    for (size_t j = 0; j < dot_columns; ++j) {
      if (rows > 1) __builtin_prefetch(column[j] + vector.at + dot_columns * stride);
      w[j] = vector.load(column[j]);
    }
#pragma GCC unroll 6
    for (size_t i = 0; i < rows; ++i) {
      Vec x = vector.load(row[i]);
#if defined(__AVX512F__)
      asm("" : "+v"(x));  // GCC would otherwise load it again for each column.
#endif
#pragma GCC unroll 4
      for (size_t j = 0; j < dot_columns; ++j) sums[i][j] += x * w[j];
    }
  });
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) dots[i] = totals_of(sums[i]);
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
  if (product.right.inner <= longest_short_dot) {
    dot_products(product, top, left, width, 0, product.right.inner, all_dots);
  } else {
    long_dot_products(product, top, left, width, all_dots);
  }
#pragma GCC unroll 6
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

template <size_t rows = dot_rows>
PLAIT_INLINE void dot_tiles(const Gemm& product, size_t top, size_t bottom, size_t left,
                            size_t width) {
  for (; top + rows <= bottom; top += rows) dot_tile<rows>(product, top, left, width);
  if constexpr (rows > 1) dot_tiles<rows - 1>(product, top, bottom, left, width);
}

// One column takes four rows at once, and gives the same bits as a tile would. It leaves the last
// few rows, and gives the first of them.
size_t dot_one_column(const Gemm& product, size_t top, size_t bottom, size_t left) {
  const float* column = product.right.data + left * product.right.stride;
  for (; top + 4 <= bottom; top += 4) {
    const float* const* rows = product.left + top;
    Vec sums[4] = {};
    for_each_vector(product.right.inner, [&](auto vector) __attribute__((always_inline)) {
      const Vec w = vector.load(column);
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) sums[i] += vector.load(rows[i]) * w;
    });
    const Quad dots = totals_of(sums);
    for (size_t i = 0; i < 4; ++i) {
      const float* addend = product.addend[top + i];
      product.out[top + i][left] = dots[i] + (addend ? addend[left] : 0);
    }
  }
  return top;
}

void multiply_by_dots(const Gemm& product, Window window) {
  if (product.right.columns == 1 && product.right.inner <= longest_short_dot) {
    window.top = dot_one_column(product, window.top, window.bottom, window.left);
  }
  for (size_t left = window.left; left < window.right; left += dot_columns) {
    dot_tiles(product, window.top, window.bottom, left, min(dot_columns, window.right - left));
  }
}

}  // namespace
}  // namespace plait

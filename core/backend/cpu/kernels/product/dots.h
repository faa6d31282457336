// Rows times a transposed matrix, as dot products, so that nothing has to be packed. Every path
// adds the lanes of a sum in the same order, so a row's bits do not depend on the other rows.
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

// Adds up each group of four lanes, for four vectors, whose results take turns.
PLAIT_INLINE Vec quads_of(const Vec* sums) {
  return add_pairs<2>(add_pairs<1>(sums[0], sums[1]), add_pairs<1>(sums[2], sums[3]));
}

PLAIT_INLINE Quad totals_of(const Vec (&sums)[4]) { return fold(quads_of(sums)); }

// Which of the next tile's columns a tile fetches meanwhile: all, or one by its number.
struct AllColumns {};

template <size_t rows>
PLAIT_INLINE void dot_products(const Gemm& product, size_t top, size_t left, size_t width,
                               size_t first, size_t inner, Quad (&dots)[rows], auto fetched) {
  const size_t stride = product.right.stride;
  constexpr bool fetches_all = std::is_same_v<decltype(fetched), AllColumns>;
  // Three rows' sums leave too few of 16 registers to hold both sides.
  constexpr bool has_room = lanes == 16 || rows == 2;
  const float* row[rows];
  const float* column[dot_columns];
  for (size_t i = 0; i < rows; ++i) row[i] = product.left[top + i] + first;
  for (size_t j = 0; j < dot_columns; ++j) {
    column[j] = product.right.data + (left + min(j, width - 1)) * stride + first;
  }
  Vec sums[rows][dot_columns] = {};
  for_each_vector(inner, [&](auto vector) __attribute__((always_inline)) {
    if constexpr (!fetches_all) {
      __builtin_prefetch(column[0] + vector.at + (dot_columns + fetched) * stride);
    }
    Vec w[dot_columns];
#pragma GCC unroll 4
    for (size_t j = 0; j < dot_columns; ++j) {
      if (rows > 1 && fetches_all) __builtin_prefetch(column[j] + vector.at + dot_columns * stride);
      w[j] = vector.load(column[j]);
      if constexpr (rows > 1 && has_room) keep_in_register(w[j]);
    }
#pragma GCC unroll 6
    for (size_t i = 0; i < rows; ++i) {
      Vec x = vector.load(row[i]);
      if constexpr (has_room) keep_in_register(x);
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
    dot_products(product, top, left, width, first, min(piece, inner - first), dots, AllColumns());
    for (size_t i = 0; i < rows; ++i) totals[i] += __builtin_convertvector(dots[i], Doubles);
  }
  for (size_t i = 0; i < rows; ++i) dots[i] = __builtin_convertvector(totals[i], Quad);
}

template <size_t rows>
PLAIT_INLINE void dot_tile(const Gemm& product, size_t top, size_t left, size_t width,
                           auto fetched) {
  Quad all_dots[rows];
  if (product.right.inner <= longest_short_dot) {
    dot_products(product, top, left, width, 0, product.right.inner, all_dots, fetched);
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
                            size_t width, auto fetched) {
  for (; top + rows <= bottom; top += rows) dot_tile<rows>(product, top, left, width, fetched);
  if constexpr (rows > 1) dot_tiles<rows - 1>(product, top, bottom, left, width, fetched);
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

// One or two rows take enough columns at once for a whole vector of results, and so have enough
// sums in flight. It leaves the last few columns, and gives the first of them.
template <size_t rows>
size_t dot_few_rows(const Gemm& product, Window window) {
  constexpr size_t columns = lanes / rows;
  const size_t stride = product.right.stride;
  const float* row[rows];
  for (size_t i = 0; i < rows; ++i) row[i] = product.left[window.top + i];
  size_t left = window.left;
  for (; left + columns <= window.right; left += columns) {
    const float* first = product.right.data + left * stride;
    Vec sums[lanes] = {};
    for_each_vector(product.right.inner, [&](auto vector) __attribute__((always_inline)) {
      Vec x[rows];
      for (size_t i = 0; i < rows; ++i) x[i] = vector.load(row[i]);
      const float* column = first;
#pragma GCC unroll 16
      for (size_t j = 0; j < columns; ++j, column += stride) {
        asm("" : "+r"(column));  // GCC would otherwise keep an address for each, and run out.
        Vec w = vector.load(column);
        if constexpr (rows > 1) keep_in_register(w);
        for (size_t i = 0; i < rows; ++i) sums[i * columns + j] += x[i] * w;
      }
    });
    Vec quads[lanes / 4];
#pragma GCC unroll 4
    for (size_t q = 0; q < lanes / 4; ++q) quads[q] = quads_of(sums + 4 * q);
#if PLAIT_LANES == 16
    quads[0] = add_pairs<8>(quads[0], quads[2]), quads[1] = add_pairs<8>(quads[1], quads[3]);
#endif
#if PLAIT_LANES >= 8
    quads[0] = add_pairs<4>(quads[0], quads[1]);
#endif
    float dots[rows][columns];
    __builtin_memcpy(dots, quads, sizeof dots);
#pragma GCC unroll 2
    for (size_t i = 0; i < rows; ++i) {
      const float* addend = product.addend[window.top + i];
      float terms[columns] = {};
      if (addend) __builtin_memcpy(terms, addend + left, sizeof terms);
      for (size_t j = 0; j < columns; ++j) dots[i][j] += terms[j];
      __builtin_memcpy(product.out[window.top + i] + left, dots[i], sizeof terms);
    }
  }
  return left;
}

// For a gradient's long sums. A piece of a few columns stays in the first-level cache while all the
// rows pass by, and the tiles take turns to fetch the next columns.
constexpr size_t cached_piece = 512;
void multiply_piece_by_piece(const Gemm& product, Window window) {
  const size_t inner = product.right.inner, pieces = (inner + cached_piece - 1) / cached_piece;
  const size_t length = (inner + pieces * line_floats - 1) / (pieces * line_floats) * line_floats;
  const size_t rows = window.bottom - window.top;
  const size_t tiles =
      rows > dot_columns * dot_rows ? (rows + dot_rows - 1) / dot_rows : dot_columns;
  size_t edges[most_rows_for_dots];
  for (size_t tile = 0; tile <= tiles; ++tile) edges[tile] = rows * tile / tiles;
  const float* left[most_rows_for_dots];
  for (size_t first = 0; first < inner; first += length) {
    Gemm piece = product;
    piece.left = left, piece.out += window.top;
    piece.addend = first == 0 ? product.addend + window.top : piece.out;
    piece.right.data += first, piece.right.inner = min(length, inner - first);
    for (size_t i = 0; i < rows; ++i) left[i] = product.left[window.top + i] + first;
    for (size_t column = window.left; column < window.right; column += dot_columns) {
      for (size_t tile = 0; tile < tiles; ++tile) {
        dot_tiles(piece, edges[tile], edges[tile + 1], column,
                  min(dot_columns, window.right - column), tile % dot_columns);
      }
    }
  }
}

void multiply_by_dots(const Gemm& product, Window window) {
  constexpr size_t cached_floats = 64 << 10;
  const size_t inner = product.right.inner, columns = product.right.columns;
  const size_t rows = window.bottom - window.top;
  if (product.sums_in_any_order && product.rows > few_rows_for_dots &&
      product.rows <= most_rows_for_dots && columns >= dot_columns && inner > cached_piece &&
      inner <= 128 * cached_piece) {
    return multiply_piece_by_piece(product, window);
  }
  if (inner <= longest_short_dot && columns == 1) {
    window.top = dot_one_column(product, window.top, window.bottom, window.left);
  } else if (inner <= longest_short_dot && rows <= 2 && inner * columns <= 2 * cached_floats) {
    window.left = rows == 1 ? dot_few_rows<1>(product, window) : dot_few_rows<2>(product, window);
  }
  // Few rows stay in the first-level cache. With more, a block of columns stays in the second.
  const size_t height = rows <= 2 * dot_rows ? rows : dot_rows;
  const size_t width = (cached_floats / (inner + 1) / dot_columns + 4) * dot_columns;
  for (size_t first = window.left; first < window.right; first += width) {
    const size_t end = min(window.right, first + width);
    for (size_t top = window.top; top < window.bottom; top += height) {
      for (size_t left = first; left < end; left += dot_columns) {
        dot_tiles(product, top, min(window.bottom, top + height), left,
                  min(dot_columns, end - left), AllColumns());
      }
    }
  }
}

}  // namespace
}  // namespace plait

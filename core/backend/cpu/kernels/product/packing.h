// Lays a matrix out for the product kernel: in panels of a few columns, each panel row by row,
// and the last one padded with zeros to a whole vector.
#pragma once

#include "backend/cpu/kernels/simd.h"

namespace plait {
namespace {

// A tile of 6 rows by one panel fills the registers: 32 with AVX-512, and otherwise 16.
constexpr size_t tile_rows = 6;
constexpr size_t panel_vectors = lanes == 16 ? 4 : 2;
constexpr size_t panel_width = panel_vectors * lanes;

PLAIT_INLINE const float* row_of(const Matrix& matrix, size_t row) {
  return matrix.rows ? matrix.rows[row] : matrix.data + row * matrix.stride;
}

void pack_rows(const Matrix matrix, Window part, float* packed) {
  const size_t depth = part.bottom - part.top, width = part.right - part.left;
  for (size_t k = 0; k < depth; ++k) {
    const float* row = row_of(matrix, part.top + k) + part.left;
    const float* ahead = row_of(matrix, part.top + min(k + 4, depth - 1)) + part.left;
    float* to = packed + k * panel_width;
    size_t at = 0;
    for (; at + panel_width <= width; at += panel_width, to += depth * panel_width) {
      for (size_t v = 0; v < panel_vectors; ++v) {
        if (v * lanes % 16 == 0) __builtin_prefetch(ahead + at + v * lanes);
        FullVector{v * lanes}.store(to, FullVector{at + v * lanes}.load(row));
      }
    }
    if (at == width) continue;
    for (size_t v = 0; v < panel_vectors; ++v, at += lanes) {
      const Vec rest = at + lanes <= width ? FullVector{at}.load(row)
                       : at < width        ? PartialVector{at, width - at}.load(row)
                                           : Vec{};
      FullVector{v * lanes}.store(to, rest);
    }
  }
}

void pack_transposed(const Matrix matrix, Window part, float* packed) {
  const size_t depth = part.bottom - part.top, width = part.right - part.left;
  for (size_t at = 0; at < width; at += lanes) {
    float* to = packed + at / panel_width * depth * panel_width + at % panel_width;
    const float* from = matrix.data + (part.left + at) * matrix.stride + part.top;
    const size_t ahead = at + 2 * lanes <= width ? lanes * matrix.stride : 0;
    for_each_vector(depth, [&](auto vector) __attribute__((always_inline)) {
      transpose_part(
          width - at, depth - vector.at,
          [&](size_t j) {
            __builtin_prefetch(from + j * matrix.stride + vector.at + ahead, 0, 2);
            return vector.load(from + j * matrix.stride);
          },
          [&](size_t k, Vec row) { FullVector{(vector.at + k) * panel_width}.store(to, row); });
    });
  }
}

void pack_part(const Matrix& matrix, Window part, float* packed) {
  (matrix.layout == Matrix::transposed ? pack_transposed : pack_rows)(matrix, part, packed);
}

void pack(const Matrix& matrix, float* packed) {
  constexpr size_t strip = 4 * panel_width;
  for (size_t left = 0; left < matrix.columns; left += strip) {
    const Window part{0, matrix.inner, left, min(left + strip, matrix.columns)};
    pack_part(matrix, part, packed + left * matrix.inner);
  }
}

}  // namespace
}  // namespace plait

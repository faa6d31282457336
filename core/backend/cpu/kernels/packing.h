// Lays a matrix out for the product kernel: in panels of a few columns, each panel row by row,
// and the last one padded with zeros.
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
  const size_t padded = (width + panel_width - 1) / panel_width * panel_width;
  for (size_t at = 0; at < padded; at += 4) {
    float* to = packed + at / panel_width * depth * panel_width + at % panel_width;
    const auto column = [&](size_t i) {
      return matrix.data + (part.left + at + i) * matrix.stride + part.top;
    };
    size_t k = 0;
    for (; at + 4 <= width && k + 4 <= depth; k += 4) {
      Quad square[4];
      for (size_t i = 0; i < 4; ++i) __builtin_memcpy(&square[i], column(i) + k, sizeof(Quad));
      transpose(square);
      for (size_t i = 0; i < 4; ++i) {
        __builtin_memcpy(to + (k + i) * panel_width, &square[i], sizeof(Quad));
      }
    }
    for (; k < depth; ++k) {
      for (size_t i = 0; i < 4; ++i) to[k * panel_width + i] = at + i < width ? column(i)[k] : 0;
    }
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

// The matrix product. A block of the right side stays in the second-level cache, and a tile of
// rows sweeps across it with its sums in registers.
#pragma once

#include "kernels/dots.h"
#include "kernels/packing.h"

namespace plait {
namespace {

constexpr size_t block_depth = 256;
constexpr size_t block_floats = 32 << 10;
// A tile of a transposed left side is copied, with this many floats for each step of the depth.
constexpr size_t left_step = 8;
static_assert(block_floats + block_depth * left_step <= product_scratch_floats);

// A tile of rows against some neighbouring panels.
struct Strip {
  const float* left[tile_rows];
  float* const* out;
  const float* const* addend;
  size_t depth;
  const float* right;
  size_t row_step, panel_step;  // Within `right`.
  size_t column, width;         // Within `out`.
};

template <size_t rows, size_t vectors, size_t step>
PLAIT_INLINE void tile(const Strip& strip, size_t at) {
  const float* right = strip.right + at / panel_width * strip.panel_step;
  const size_t row_step = strip.row_step, panel_step = strip.panel_step;
  const float* left[rows];
  Vec sums[rows][vectors];
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) {
    left[i] = step == 1 ? strip.left[i] : strip.left[0] + i;
    __builtin_prefetch(strip.out[i] + strip.column + at, 1);
#pragma GCC unroll 8
    for (size_t v = 0; v < vectors; ++v) sums[i][v] = Vec{};
  }
#pragma GCC unroll 2
  for (size_t k = 0, end = strip.depth * step; k != end; k += step, right += row_step) {
    Vec w[vectors];
#pragma GCC unroll 8
    for (size_t v = 0; v < vectors; ++v) {
      w[v] = Whole{v % panel_vectors * lanes}.load(right + v / panel_vectors * panel_step);
    }
#pragma GCC unroll 6
    for (size_t i = 0; i < rows; ++i) {
      const Vec x = splat(left[i][k]);
#pragma GCC unroll 8
      for (size_t v = 0; v < vectors; ++v) sums[i][v] += x * w[v];
    }
  }
  const size_t column = strip.column + at, last = strip.width - at - (vectors - 1) * lanes;
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) {
    const float* addend = strip.addend[i];
    float* out = strip.out[i];
    const auto finish = [&](auto span, Vec sum) __attribute__((always_inline)) {
      span.store(out, addend ? sum + span.load(addend) : sum);
    };
#pragma GCC unroll 8
    for (size_t v = 0; v < vectors; ++v) {
      if (v + 1 < vectors || last >= lanes) {
        finish(Whole{column + v * lanes}, sums[i][v]);
      } else {
        finish(Part{column + v * lanes, last}, sums[i][v]);
      }
    }
  }
}

template <size_t rows, size_t vectors, size_t step>
PLAIT_INLINE void narrow_tile(const Strip& strip, size_t at) {
  if (strip.width - at > (vectors - 1) * lanes) return tile<rows, vectors, step>(strip, at);
  if constexpr (vectors > 1) narrow_tile<rows, vectors - 1, step>(strip, at);
}

template <size_t rows, size_t step>
void run_strip(const Strip& given) {
  const Strip strip = given;
  // Few rows take several panels at once, to have enough independent sums in flight.
  constexpr size_t vectors = rows == 1 ? 8 : rows == 2 ? 4 : panel_vectors;
  size_t at = 0;
  if constexpr (vectors > panel_vectors) {
    for (; at + vectors * lanes <= strip.width; at += vectors * lanes) {
      tile<rows, vectors, step>(strip, at);
    }
  }
  for (; at < strip.width; at += panel_width) narrow_tile<rows, panel_vectors, step>(strip, at);
}

template <size_t step>
constexpr void (*strip_runners[])(const Strip&) = {
    run_strip<1, step>, run_strip<2, step>, run_strip<3, step>,
    run_strip<4, step>, run_strip<5, step>, run_strip<6, step>,
};

// Shares the last rows evenly between two tiles, since a tile of one or two rows is slow.
PLAIT_INLINE size_t next_tile_rows(size_t remaining) {
  return remaining <= tile_rows ? remaining : least(tile_rows, (remaining + 1) / 2);
}

void gather_left(const float* const* columns, size_t depth, size_t top, size_t rows, bool has_more,
                 float* to) {
  for (size_t k = 0; k < depth; ++k, to += left_step) {
    if (has_more) {
      __builtin_memcpy(to, columns[k] + top, left_step * sizeof(float));
    } else {
      for (size_t i = 0; i < rows; ++i) to[i] = columns[k][top + i];
    }
  }
}

// All of the window's rows against one block, whose place is already in `strip`.
void run_block(const Product& product, Window window, size_t first_inner, Strip strip,
               float* gathered) {
  for (size_t top = window.top, rows; top < window.bottom; top += rows) {
    rows = next_tile_rows(window.bottom - top);
    strip.out = product.out + top;
    strip.addend = first_inner == 0 ? product.addend + top : strip.out;
    if (product.left_transposed) {
      gather_left(product.left + first_inner, strip.depth, top, rows,
                  top + left_step <= product.rows, gathered);
      strip.left[0] = gathered;
      strip_runners<left_step>[rows - 1](strip);
    } else {
      for (size_t i = 0; i < rows; ++i) strip.left[i] = product.left[top + i] + first_inner;
      strip_runners<1>[rows - 1](strip);
    }
  }
}

void multiply(const Product& product, Window window, float* scratch) {
  const Matrix& right = product.right;
  if (multiplies_by_dots(right, product.rows)) return multiply_by_dots(product, window);
  const size_t blocks = right.inner == 0 ? 1 : (right.inner + block_depth - 1) / block_depth;
  // One tile reads each element once, and so gains nothing from a packed copy.
  const bool in_place = right.layout == Matrix::plain && product.rows <= tile_rows;
  for (size_t block = 0; block < blocks; ++block) {
    const size_t first = right.inner * block / blocks, end = right.inner * (block + 1) / blocks;
    const size_t widest = block_floats / (end - first < 32 ? 32 : end - first) / 64 * 64;
    Strip strip{};
    strip.depth = end - first;
    for (strip.column = window.left; strip.column < window.right; strip.column += strip.width) {
      strip.width = least(widest, window.right - strip.column);
      strip.row_step = panel_width;
      if (right.layout == Matrix::packed) {
        strip.right = right.data + strip.column * right.inner + first * panel_width;
        strip.panel_step = right.inner * panel_width;
      } else if (in_place && strip.width >= lanes) {
        strip.width -= strip.width % (strip.width >= panel_width ? panel_width : lanes);
        strip.right = right.data + first * right.columns + strip.column;
        strip.row_step = right.columns;
        strip.panel_step = panel_width;
      } else {
        pack_part(right, {first, end, strip.column, strip.column + strip.width}, scratch);
        strip.right = scratch;
        strip.panel_step = strip.depth * panel_width;
      }
      run_block(product, window, first, strip, scratch + block_floats);
    }
  }
}

}  // namespace
}  // namespace plait

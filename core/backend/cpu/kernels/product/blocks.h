// The matrix product. A block of the right side stays in the second-level cache while tiles cover
// it.
#pragma once

#include "backend/cpu/kernels/product/dots.h"
#include "backend/cpu/kernels/product/tiles.h"
#include "backend/cpu/kernels/product/vector_products.h"

namespace plait {
namespace {

constexpr size_t block_floats = 32 << 10;
// A transposed left side is copied tile by tile, this many rows at a time, after the block.
constexpr size_t most_gathered_rows = 171 * tile_rows;
static_assert(block_floats + block_depth * (most_gathered_rows + 1) <= scratch_floats);

// Where the columns go on, each copy is a whole 8 floats, and the next overwrites its excess.
void gather_left(const float* const* columns, size_t depth, size_t top, size_t rows, size_t length,
                 float* to) {
  if (top + 8 > length) {
    for (size_t k = 0; k < depth; ++k, to += tile_rows) {
      for (size_t i = 0; i < rows; ++i) to[i] = columns[k][top + i];
    }
    return;
  }
#pragma GCC unroll 4
  for (size_t k = 0; k < depth; ++k) {
    const float* from = columns[k] + top;
    __builtin_prefetch(from + line_floats, 0, 2);
    float eight __attribute__((vector_size(32)));
    __builtin_memcpy(&eight, from, sizeof eight);
    __builtin_memcpy(to + k * tile_rows, &eight, sizeof eight);
  }
}

// All of the window's rows against one block, whose place is already in `strip`.
void run_block(const Gemm& product, Window window, size_t first_inner, Strip& strip,
               Prefetcher& ahead, float* gathered) {
  const bool is_first = strip.column == window.left;
  const bool is_only = is_first && strip.column + strip.width == window.right;
  const bool is_first_or_large =
      is_first || (window.bottom - window.top) * strip.depth > block_floats;
  for (size_t top = window.top, rows; top < window.bottom; top += rows) {
    rows = next_tile_rows(window.bottom - top);
    strip.out = product.out + top;
    strip.addend = first_inner == 0 ? product.addend + top : strip.out;
    if (product.left_transposed) {
      strip.left[0] = gathered;
      if (is_first)
        gather_left(product.left + first_inner, strip.depth, top, rows, product.rows, gathered);
      if (!is_only) gathered += strip.depth * tile_rows;
      if (!is_first && strip.depth >= 64) ahead.add(gathered, strip.depth * tile_rows);
      strip_runners<Layout::gathered>[rows - 1](strip, ahead);
      continue;
    }
    for (size_t i = 0; i < rows; ++i) strip.left[i] = product.left[top + i] + first_inner;
    for (size_t next = min(window.bottom, top + rows + tile_rows);
         is_first_or_large && next-- > top + rows;) {
      ahead.add(product.left[next] + first_inner, strip.depth);
    }
    strip_runners<Layout::rows>[rows - 1](strip, ahead);
  }
}

// Cuts a window's share of the right side into blocks: across, and then down.
class Blocks {
 public:
  Blocks(const Matrix& right, Window window)
      : inner_(right.inner), window_(window), layers_(layers_of(inner_)) {}

  // An empty block follows the last.
  Window next() {
    if (column_ == window_.right) ++layer_, column_ = window_.left;
    if (layer_ >= layers_) return {};
    const size_t top = inner_ * layer_ / layers_, bottom = inner_ * (layer_ + 1) / layers_;
    const size_t widest = block_floats / (bottom - top < 128 ? 128 : bottom - top) / 64 * 64;
    const size_t width = min(widest, window_.right - column_);
    column_ += width;
    return {top, bottom, column_ - width, column_};
  }

 private:
  size_t inner_;
  Window window_;
  size_t layers_, layer_ = 0, column_ = window_.left;
};

void multiply_by_blocks(const Gemm& product, Window window, float* scratch) {
  const Matrix& right = product.right;
  const bool in_place = multiplies_in_place(right, product.rows);
  const bool likely_cold =
      right.layout == Matrix::scattered || right.inner * right.columns > 2 * block_floats;
  Blocks blocks(right, window);
  Prefetcher ahead;
  for (Window block = blocks.next(), next; block.left < block.right; block = next) {
    next = blocks.next();
    Strip strip;
    strip.depth = block.bottom - block.top;
    strip.column = block.left;
    strip.width = block.right - block.left;
    strip.row_step = panel_width, strip.is_in_place = in_place;
    if (right.layout == Matrix::packed) {
      strip.right = right.data + block.left * right.inner + block.top * panel_width;
      strip.panel_step = right.inner * panel_width;
    } else if (in_place) {
      strip.right = right.data + block.top * right.stride + block.left;
      strip.row_step = right.stride;
      strip.panel_step = panel_width;
    } else {
      pack_part(right, block, scratch);
      strip.right = scratch;
      strip.panel_step = strip.depth * panel_width;
    }
    ahead.clear();
    if (likely_cold && product.rows > 2) {
      ahead.add(right, next);
      const size_t tiles = (window.bottom - window.top + tile_rows - 1) / tile_rows;
      ahead.spread_over(tiles * strip.depth * strip.width / panel_width);
    }
    run_block(product, window, block.top, strip, ahead, scratch + block_floats);
  }
}

// A sum of outer products is read where it lies, unless it has many long terms. Those might lie at
// distances that make them compete for a few places in the cache. The narrowest tiles do too little
// to pay for finding each term.
PLAIT_INLINE bool reads_terms_in_place(const Gemm& product) {
  if (lanes < 8) return false;
  return product.right.inner <= 48 || (product.rows <= 512 && product.right.columns <= 512);
}

void add_outer_products(const Gemm& product, Window window) {
  Blocks blocks(product.right, window);
  Prefetcher unused;
  for (Window block = blocks.next(); block.left < block.right; block = blocks.next()) {
    Strip strip;
    strip.depth = block.bottom - block.top;
    strip.column = block.left, strip.width = block.right - block.left;
    strip.left_columns = product.left + block.top,
    strip.right_rows = product.right.rows + block.top;
    for (size_t top = window.top, rows; top < window.bottom; top += rows) {
      rows = next_tile_rows(window.bottom - top);
      strip.top = top, strip.out = product.out + top;
      strip.addend = block.top == 0 ? product.addend + top : strip.out;
      strip_runners<Layout::listed>[rows - 1](strip, unused);
    }
  }
}

// Such a product takes less time than cutting it into blocks would.
PLAIT_INLINE bool is_tiny(const Gemm& product) {
  const Matrix& right = product.right;
  return product.rows <= 16 && right.inner <= lanes && right.columns <= lanes &&
         right.layout != Matrix::packed &&
         (product.sums_in_any_order || !multiplies_by_dots(product));
}

// A masked load would wait for the masked store of the row before, so it goes by whole quads.
PLAIT_INLINE void finish_tiny_row(Vec sums, const float* addend, float* out, size_t columns) {
  Quad quads[lanes / 4];
  __builtin_memcpy(quads, &sums, sizeof sums);
#pragma GCC unroll 4
  for (size_t at = 0; at < lanes; at += 4) {
    if (at + 4 > columns) break;
    Quad before;
    if (addend) __builtin_memcpy(&before, addend + at, sizeof before), quads[at / 4] += before;
    __builtin_memcpy(out + at, &quads[at / 4], sizeof before);
  }
  for (size_t at = columns / 4 * 4; at < columns; ++at)
    out[at] = addend ? sums[at] + addend[at] : sums[at];
}

// Each row of the right side is one vector. It sums in a tile's order, and so gives the same bits.
void multiply_tiny(const Gemm& product, Window window) {
  const Matrix& right = product.right;
  const size_t inner = right.inner;
  Vec w[lanes];
  if (right.layout == Matrix::transposed) {
    transpose_part(
        right.columns, inner,
        [&](size_t j) { return PartialVector{0, inner}.load(right.data + j * right.stride); },
        [&](size_t k, Vec row) { w[k] = row; });
  } else {
    for (size_t k = 0; k < inner; ++k)
      w[k] = PartialVector{0, right.columns}.load(row_of(right, k));
  }
  constexpr size_t together = 4;
  for (size_t top = window.top; top < window.bottom; top += together) {
    Vec sums[together] = {};
    const auto add_all = [&](auto left) __attribute__((always_inline)) {
      for (size_t k = 0; k < inner; ++k) {
#pragma GCC unroll 4
        for (size_t i = 0; i < together; ++i) {
          sums[i] += splat(left(min(top + i, window.bottom - 1), k)) * w[k];
        }
      }
    };
    product.left_transposed ? add_all([&](size_t i, size_t k) { return product.left[k][i]; })
                            : add_all([&](size_t i, size_t k) { return product.left[i][k]; });
#pragma GCC unroll 4
    for (size_t i = 0; i < together; ++i) {
      if (top + i == window.bottom) break;
      finish_tiny_row(sums[i], product.addend[top + i], product.out[top + i], right.columns);
    }
  }
}

void multiply(const Gemm& product, Window window, float* scratch) {
  if (scales_a_row(product.right)) return scale_row(product, window);
  if (is_tiny(product)) return multiply_tiny(product, window);
  // A tile would read a large matrix in short pieces, which the processor fetches badly.
  const bool is_large = product.right.layout == Matrix::plain && product.right.columns >= 256 &&
                        product.right.inner * product.right.columns > 2 * block_floats;
  if (product.rows == 1 && product.right.inner > 0 && (product.left_transposed || is_large)) {
    return sum_weighted_rows(product, window);
  }
  if (multiplies_by_dots(product)) return multiply_by_dots(product, window);
  if (!product.left_transposed) return multiply_by_blocks(product, window, scratch);
  if (reads_terms_in_place(product)) return add_outer_products(product, window);
  for (size_t top = window.top; top < window.bottom; top += most_gathered_rows) {
    const size_t bottom = min(window.bottom, top + most_gathered_rows);
    multiply_by_blocks(product, {top, bottom, window.left, window.right}, scratch);
  }
}

}  // namespace
}  // namespace plait

// The loops that both narrow formats share. Each side of a product is made of 32-bit words that
// hold two or four neighbours along the inner axis, which is what dot product instructions take.
//
// A format provides:
//   Sums                                          a vector of running sums
//   block_words, words_per_step                   the depth of a block, and of one step through it
//   step<rows, vectors>(sums, left, right)        adds a step's dot products to a tile of sums
//   encode_left(rows, left), right(columns)       the words of both sides, for the current block
//   result(sums, row, column)                     the sums as floats
#pragma once

#include "backend/cpu/kernels/simd.h"
#include "backend/cpu/narrow/kernels.h"

namespace plait {
namespace {

constexpr size_t panel_columns = Int8Matrix::panel_columns;
constexpr size_t line_words = 16;
// An odd number of cache lines, so that the rows of a tile do not evict one another.
constexpr size_t left_stride = 512 + line_words;
constexpr size_t most_left_rows = 480;
// The left side's share of the second-level cache, and the right side's share of the first.
constexpr size_t left_block_words = 48 << 10, right_block_words = 4 << 10;

PLAIT_INLINE size_t divide_up(size_t count, size_t unit) { return (count + unit - 1) / unit; }

PLAIT_INLINE Bits load_words(const uint32_t* from) {
  Bits words;
  __builtin_memcpy(&words, from, sizeof words);
  return words;
}

PLAIT_INLINE void store_words(uint32_t* to, Bits words) {
  __builtin_memcpy(to, &words, sizeof words);
}

PLAIT_INLINE Bits splat_word(uint32_t word) { return word - Bits{}; }

struct Range {
  size_t first, count;
};

// Neighbouring panels of the right side.
struct Panels {
  // The vector of words that is `v` vectors across and `k` words down.
  PLAIT_INLINE Bits load(size_t k, size_t v) const {
    const size_t column = v * lanes;
    return load_words(words + column / panel_columns * stride + k * panel_columns +
                      column % panel_columns);
  }

  const uint32_t* words;
  size_t stride;
};

// One tile's part of a product.
struct Tile {
  const uint32_t* left;
  Panels right;
  size_t depth;  // In words.
  size_t row;    // Within the block of the left side.
  Range columns;
  float* const* out;
  const float* const* addend;
};

template <class Format, size_t rows, size_t vectors>
[[gnu::noinline]] void multiply_tile(const Format& format, const Tile& tile) {
  typename Format::Sums sums[rows][vectors];
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) {
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; ++v) sums[i][v] = typename Format::Sums{};
    __builtin_prefetch(tile.out[i] + tile.columns.first, 1);
  }
  const uint32_t *left = tile.left, *const end = left + tile.depth;
  for (Panels right = tile.right; left < end; left += Format::words_per_step) {
    Format::step(sums, left, right);
    right.words += Format::words_per_step * panel_columns;
  }
  const size_t first = tile.columns.first, last = tile.columns.count - (vectors - 1) * lanes;
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) {
    const float* addend = tile.addend[i];
    float* out = tile.out[i];
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; ++v) {
      const size_t column = first + v * lanes;
      const Vec result = format.result(sums[i][v], tile.row + i, column);
      const auto finish = [&](auto vector) __attribute__((always_inline)) {
        vector.store(out, addend ? result + vector.load(addend) : result);
      };
      v + 1 < vectors || last == lanes ? finish(FullVector{column})
                                       : finish(PartialVector{column, last});
    }
  }
}

// Picks the smallest tile that covers `height` rows and the tile's columns.
template <class Format, size_t rows = Format::tile_rows, size_t vectors = Format::tile_vectors>
PLAIT_INLINE void multiply_any_tile(const Format& format, const Tile& tile, size_t height) {
  if constexpr (rows > 1) {
    if (height < rows) return multiply_any_tile<Format, rows - 1, vectors>(format, tile, height);
  }
  if constexpr (vectors > 1) {
    if (tile.columns.count <= (vectors - 1) * lanes) {
      return multiply_any_tile<Format, rows, vectors - 1>(format, tile, height);
    }
  }
  multiply_tile<Format, rows, vectors>(format, tile);
}

// A block of rows against all of the window's columns. A few panels stay in the first-level cache
// while the rows pass by, and meanwhile the panels after them are fetched.
template <class Format>
void multiply_rows(Format& format, Tile tile, size_t height, Window window) {
  constexpr size_t tile_width = Format::tile_vectors * lanes;
  static_assert(tile_width % panel_columns == 0);
  const size_t tiles = right_block_words / tile_width / (tile.depth < 64 ? 64 : tile.depth);
  const size_t width = tile_width * (tiles > 0 ? tiles : 1);
  const size_t lines_per_tile = min(32, divide_up(tile.depth * Format::tile_rows, height));
  const Tile top = tile;
  for (size_t left = window.left; left < window.right; left += width) {
    const size_t right = min(window.right, left + width);
    const Panels panels = format.right({left, right - left});
    const bool fetches = format.right_is_stored() && right < window.right;
    for (size_t row = 0, fetched = 0; row < height; row += Format::tile_rows) {
      tile.row = row;
      tile.left = top.left + row * left_stride;
      tile.out = top.out + row;
      tile.addend = top.addend + row;
      const size_t fetch_end = fetches ? min(tile.depth, fetched + lines_per_tile) : 0;
      for (size_t at = 0; left + at < right; at += tile_width) {
        tile.right = {panels.words + at / panel_columns * panels.stride, panels.stride};
        tile.columns = {left + at, min(tile_width, right - left - at)};
        for (size_t next = width; next < width + tile_width; next += panel_columns) {
          const uint32_t* panel = tile.right.words + next / panel_columns * panels.stride;
          for (size_t k = fetched; k < fetch_end; ++k) {
            __builtin_prefetch(panel + k * panel_columns, 0, 2);
          }
        }
        multiply_any_tile(format, tile, height - row);
      }
      fetched = fetch_end;
    }
  }
}

// `left` has room for `most_left_rows` rows of words.
template <class Format>
void multiply_blocks(Format& format, const Gemm& product, Window window, uint32_t* left) {
  static_assert(Format::block_words + line_words <= left_stride);
  constexpr size_t block_inner = Format::block_words * Format::elements_per_word;
  const size_t inner = product.right.inner;
  for (size_t first = 0; first == 0 || first < inner; first += block_inner) {
    format.inner = {first, min(block_inner, inner - first)};
    const size_t depth = divide_up(format.inner.count, Format::elements_per_word);
    const size_t most_rows = min(most_left_rows, left_block_words / (depth + 1)) / 6 * 6;
    const size_t blocks = divide_up(window.bottom - window.top, most_rows);
    const size_t block_rows = divide_up(window.bottom - window.top, 6 * blocks) * 6;
    for (size_t top = window.top; top < window.bottom; top += block_rows) {
      const size_t height = min(block_rows, window.bottom - top);
      format.encode_left({top, height}, left);
      const float* const* addend = first == 0 ? product.addend : product.out;
      multiply_rows(
          format, {.left = left, .depth = depth, .out = product.out + top, .addend = addend + top},
          height, window);
    }
  }
}

// Adds dot(sum, left word, right words) to each sum of a tile, for one word of depth.
template <class Sums, size_t rows, size_t vectors>
PLAIT_INLINE void add_dots(Sums (&sums)[rows][vectors], const uint32_t* left, Panels right,
                           size_t k, auto dot) {
  Bits words[vectors];
#pragma GCC unroll 4
  for (size_t v = 0; v < vectors; ++v) words[v] = right.load(k, v);
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) {
    const Bits word = splat_word(left[i * left_stride + k]);
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; ++v) sums[i][v] = dot(sums[i][v], word, words[v]);
  }
}

}  // namespace
}  // namespace plait

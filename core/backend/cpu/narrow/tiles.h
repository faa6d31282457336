// The loops that all narrow formats share. Each side of a product is made of 32-bit words that
// hold two or four neighbours along the inner axis, which is what dot product instructions take.
// Each result is summed in one order, whatever the tile, so it never depends on the other rows.
//
// A kernel provides:
//   Sums, tile_rows, tile_vectors             a vector of running sums, and how many fit registers
//   left_words, right_lines                   what one step takes of a row, and of a panel
//   start(row)                                a row's first sums
//   step(sums, left, word, right, upcoming)   adds a step's dot products to a tile of sums
//   result(sums, row, column)                 the sums as floats
#pragma once

#include "backend/cpu/kernels/simd.h"
#include "backend/cpu/narrow/kernels.h"

namespace plait {
namespace {

constexpr size_t panel_columns = NarrowMatrix::panel_columns;
constexpr size_t line_words = NarrowMatrix::cache_line_words;
// A product goes through the right side in layers of at most this depth.
constexpr size_t layer_words = 512;
// A row has room for a word for each run after its own words. That makes an odd number of cache
// lines, so the rows of a tile do not evict one another.
constexpr size_t left_stride = layer_words + 3 * line_words;
// The left side's share of the second-level cache.
constexpr size_t most_left_rows = 384, left_block_words = 96 << 10;

// How a product uses its scratch memory.
struct Room {
  uint32_t left[most_left_rows * left_stride];
  uint32_t panel[panel_columns * layer_words];
  float floats[6 * 4 * layer_words];
};
static_assert(sizeof(Room) <= scratch_floats * sizeof(float));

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

// The vector at `at` of an array of `count` floats that is followed by zeros.
PLAIT_INLINE Vec load_or_zeros(const float* x, size_t at, size_t count) {
  return at + lanes <= count ? FullVector{at}.load(x)
         : at < count        ? PartialVector{at, count - at}.load(x)
                             : Vec{};
}

struct Range {
  size_t first, count;
};

// A panel of the right side, or a part of one.
struct Panel {
  PLAIT_INLINE uint32_t* address(size_t line, size_t column) const {
    return words + line * stride + column;
  }
  PLAIT_INLINE Panel from(size_t line, size_t column) const {
    return {address(line, column), stride};
  }
  // The vector of words that is `v` vectors across.
  PLAIT_INLINE Bits load(size_t line, size_t v) const {
    return load_words(address(line, v * lanes));
  }

  uint32_t* words;
  size_t stride;
};

PLAIT_INLINE Panel panel_at(const NarrowMatrix& matrix, size_t line, size_t column) {
  const NarrowMatrix::Column start = matrix.column(column);
  return {start.words + line * start.stride, start.stride};
}

// Words that will be needed soon. A tile fetches a few with each word of its rows, so that memory
// stays busy while it multiplies, and is never asked for a burst.
struct Upcoming {
  PLAIT_INLINE void fetch() {
#pragma GCC unroll 4
    for (size_t at = 0; at < panel_columns; at += line_words) {
      if (at >= at_once) break;
      __builtin_prefetch(words + at, 0, 2);
    }
    words += at_once;
  }

  const uint32_t* words;
  size_t at_once;
};

struct Words {
  const uint32_t* first;
  size_t count;
};

PLAIT_INLINE void fetch(const auto* first, size_t count) {
  for (size_t at = 0; at < count; at += line_words) __builtin_prefetch(first + at, 0, 2);
}

// Some lines of the panel that follows these columns, unless the window ends with them.
PLAIT_INLINE Words words_after(const NarrowMatrix& matrix, Range lines, Range columns,
                               Window window) {
  if (columns.first + columns.count == window.right) return {};
  const Panel next = panel_at(matrix, lines.first, columns.first + columns.count);
  return {next.words, lines.count * next.stride};
}

// Some rows of a product, and a part of its inner axis.
struct Layer {
  Range rows, inner;
  size_t depth;  // In words of the left side.
  const uint32_t* left;
  float* const* out;
  const float* const* addend;
};

// Cuts a window into layers that suit the caches. Where the inner axis is cut depends on its length
// alone.
PLAIT_INLINE void for_each_layer(const Gemm& product, Window window, size_t elements_per_word,
                                 const Room& room, auto visit) {
  constexpr size_t run = NarrowMatrix::run_rows;
  const size_t inner = product.right.inner, runs = divide_up(inner, run);
  const size_t layers = inner == 0 ? 1 : divide_up(inner, layer_words * elements_per_word);
  for (size_t layer = 0, first = 0, end; layer < layers; ++layer, first = end) {
    end = min(inner, runs * (layer + 1) / layers * run);
    const size_t depth = divide_up(end - first, elements_per_word);
    const size_t most_rows = min(most_left_rows, left_block_words / (depth + 1)) / 6 * 6;
    const size_t blocks = divide_up(window.bottom - window.top, most_rows);
    const size_t block_rows = divide_up(window.bottom - window.top, 6 * blocks) * 6;
    for (size_t top = window.top; top < window.bottom; top += block_rows) {
      visit(Layer{{top, min(block_rows, window.bottom - top)},
                  {first, end - first},
                  depth,
                  room.left,
                  product.out + top,
                  (layer == 0 ? product.addend : product.out) + top});
    }
  }
}

PLAIT_INLINE void for_each_panel(Window window, auto visit) {
  for (size_t left = window.left; left < window.right; left += panel_columns) {
    visit(Range{left, min(panel_columns, window.right - left)});
  }
}

// One tile's part of a product.
struct Tile {
  const Layer& layer;
  size_t row;  // Within the layer.
  Range columns;
  Panel right;
  Upcoming upcoming;
};

template <class Kernel, size_t rows, size_t vectors>
[[gnu::noinline]] void multiply_tile(const Kernel& kernel, const Tile& tile) {
  const size_t first = tile.columns.first, last = tile.columns.count - (vectors - 1) * lanes;
  float* const* outs = tile.layer.out + tile.row;
  typename Kernel::Sums sums[rows][vectors];
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) {
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; ++v) {
      sums[i][v] = kernel.start(tile.row + i);
      if (v * lanes % line_words == 0) __builtin_prefetch(outs[i] + first + v * lanes, 1);
    }
  }
  const uint32_t* left = tile.layer.left + tile.row * left_stride;
  Upcoming upcoming = tile.upcoming;
  Panel right = tile.right;
  for (size_t word = 0, end = tile.layer.depth; word < end; word += Kernel::left_words) {
    Kernel::step(sums, left, word, right, upcoming);
    right = right.from(Kernel::right_lines, 0);
  }
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) {
    const float* addend = tile.layer.addend[tile.row + i];
    float* out = outs[i];
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; ++v) {
      const size_t column = first + v * lanes;
      const Vec result = kernel.result(sums[i][v], tile.row + i, column);
      const auto finish = [&](auto vector) __attribute__((always_inline)) {
        vector.store(out, addend ? result + vector.load(addend) : result);
      };
      v + 1 < vectors || last == lanes ? finish(FullVector{column})
                                       : finish(PartialVector{column, last});
    }
  }
}

// Picks the smallest tile that covers `height` rows and the tile's columns.
template <class Kernel, size_t rows = Kernel::tile_rows, size_t vectors = Kernel::tile_vectors>
PLAIT_INLINE void multiply_any_tile(const Kernel& kernel, const Tile& tile, size_t height) {
  if constexpr (rows > 1) {
    if (height < rows) return multiply_any_tile<Kernel, rows - 1, vectors>(kernel, tile, height);
  }
  if constexpr (vectors > 1) {
    if (tile.columns.count <= (vectors - 1) * lanes) {
      return multiply_any_tile<Kernel, rows, vectors - 1>(kernel, tile, height);
    }
  }
  multiply_tile<Kernel, rows, vectors>(kernel, tile);
}

// A layer's rows against one panel, which stays in cache while they pass by. The tiles share out
// the fetching of the next panel. A lone tile does better to fetch just ahead of itself.
template <class Kernel>
void multiply_panel(const Kernel& kernel, const Layer& layer, Range columns, Panel right,
                    Words next = {}) {
  constexpr size_t width = Kernel::tile_vectors * lanes, just_ahead = 1024;
  const size_t height = layer.rows.count, down = divide_up(height, Kernel::tile_rows);
  const size_t tiles = down * divide_up(columns.count, width), rows = divide_up(height, down);
  const size_t even = next.count ? divide_up(next.count, tiles * layer.depth) : 0;
  if (tiles == 1 && next.first == right.words + next.count) next.first = right.words + just_ahead;
  size_t fetched = 0;
  for (size_t at = 0; at < columns.count; at += width) {
    for (size_t row = 0; row < height; row += rows) {
      const size_t at_once = fetched >= next.count ? 0 : even < line_words ? line_words : even;
      const Tile tile{layer,
                      row,
                      {columns.first + at, min(width, columns.count - at)},
                      right.from(0, at),
                      {next.first + fetched, at_once}};
      multiply_any_tile(kernel, tile, min(rows, height - row));
      fetched += at_once * layer.depth;
    }
  }
}

// Adds dot(sum, left word, right words) to each sum of a tile, for one word of depth.
template <class Sums, size_t rows, size_t vectors>
PLAIT_INLINE void add_dots(Sums (&sums)[rows][vectors], const uint32_t* left, auto right,
                           auto dot) {
  Bits words[vectors];
#pragma GCC unroll 4
  for (size_t v = 0; v < vectors; ++v) words[v] = right(v);
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) {
    const Bits word = splat_word(left[i * left_stride]);
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; ++v) sums[i][v] = dot(sums[i][v], word, words[v]);
  }
}

}  // namespace
}  // namespace plait

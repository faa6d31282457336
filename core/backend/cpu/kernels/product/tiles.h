// The inner loops of the matrix product: a tile of rows that moves across the right side, with its
// sums in registers.
#pragma once

#include "backend/cpu/kernels/product/prefetcher.h"

namespace plait {
namespace {

// Where a tile finds its two sides.
enum class Layout {
  rows,      // The left side's rows lie anywhere, and the right side has even steps.
  gathered,  // The same, but the left side's columns have been copied one after another.
  listed,    // Each of the left side's columns and of the right side's rows lies anywhere.
};

// A tile of rows against some neighbouring panels.
struct Strip {
  const float* left[tile_rows];
  float* const* out;
  const float* const* addend;
  size_t depth;
  const float* right;
  size_t row_step, panel_step;  // Within `right`.
  bool is_in_place;             // Then its rows are not padded to whole vectors.
  size_t column, width;         // Within `out`.
  // If they are listed, these stand for the sides, and the tile starts at row `top`.
  const float *const *left_columns, *const *right_rows;
  size_t top;
};

template <size_t rows, size_t vectors>
PLAIT_INLINE void add_listed_terms(const Strip& strip, size_t at, Vec (&sums)[rows][vectors]) {
  const size_t column = strip.column + at, top = strip.top;
  const auto add_all = [&](auto last) __attribute__((always_inline)) {
#pragma GCC unroll 2
    for (size_t k = 0; k < strip.depth; ++k) {
      const float *x = strip.left_columns[k] + top, *from = strip.right_rows[k] + column;
      Vec w[vectors];
#pragma GCC unroll 8
      for (size_t v = 0; v + 1 < vectors; ++v) w[v] = FullVector{v * lanes}.load(from);
      w[vectors - 1] = last.load(from);
#pragma GCC unroll 6
      for (size_t i = 0; i < rows; ++i) {
#pragma GCC unroll 8
        for (size_t v = 0; v < vectors; ++v) sums[i][v] += splat(x[i]) * w[v];
      }
    }
  };
  const size_t start = (vectors - 1) * lanes, rest = strip.width - at - start;
  rest >= lanes ? add_all(FullVector{start}) : add_all(PartialVector{start, rest});
}

template <size_t step, size_t rows, size_t vectors>
PLAIT_INLINE void add_terms(const Strip& strip, size_t at, Prefetcher& ahead,
                            Vec (&sums)[rows][vectors]) {
  const float* right = strip.right + at / panel_width * strip.panel_step;
  const size_t row_step = strip.row_step, panel_step = strip.panel_step;
  const size_t soon = 16 * row_step;
  const float* left[rows];
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) left[i] = step == 1 ? strip.left[i] : strip.left[0] + i;
  const auto add_all = [&](auto last) __attribute__((always_inline)) {
    for (size_t k = 0, end = strip.depth * step; k != end;) {
      const size_t pause =
          rows > 2 && ahead.fetch_next() ? min(end, k + ahead.steps_per_fetch * step) : end;
#pragma GCC unroll 2
      for (; k != pause; k += step, right += row_step) {
        Vec w[vectors];
#pragma GCC unroll 8
        for (size_t v = 0; v < vectors; ++v) {
          const float* from = right + v / panel_vectors * panel_step + v % panel_vectors * lanes;
          if (step == 1 && rows > 1 && v * lanes % line_floats == 0)
            __builtin_prefetch(from + soon);
          w[v] = v + 1 < vectors ? FullVector{0}.load(from) : last.load(from);
          if constexpr (rows > 1) keep_in_register(w[v]);
        }
#pragma GCC unroll 6
        for (size_t i = 0; i < rows; ++i) {
          const Vec x = splat(left[i][k]);
#pragma GCC unroll 8
          for (size_t v = 0; v < vectors; ++v) sums[i][v] += x * w[v];
        }
      }
    }
  };
  const size_t rest = strip.width - at - (vectors - 1) * lanes;
  step != 1 || rest >= lanes || !strip.is_in_place ? add_all(FullVector{0})
                                                   : add_all(PartialVector{0, rest});
}

template <size_t rows, size_t vectors, Layout layout>
PLAIT_INLINE void tile(const Strip& strip, size_t at, Prefetcher& ahead) {
  Vec sums[rows][vectors];
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) {
#pragma GCC unroll 8
    for (size_t v = 0; v < vectors; ++v) sums[i][v] = Vec{};
  }
  for (size_t i = 0; i < rows && strip.depth >= 16; ++i) {
#pragma GCC unroll 8
    for (size_t line = 0; line < vectors * lanes; line += line_floats) {
      __builtin_prefetch(strip.out[i] + strip.column + at + line, 1);
    }
    if (strip.addend[i]) __builtin_prefetch(strip.addend[i] + strip.column + at);
  }
  if constexpr (layout == Layout::listed) {
    add_listed_terms(strip, at, sums);
  } else {
    add_terms<layout == Layout::rows ? 1 : tile_rows>(strip, at, ahead, sums);
  }
  const size_t column = strip.column + at, last = strip.width - at - (vectors - 1) * lanes;
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) {
    const float* addend = strip.addend[i];
    float* out = strip.out[i];
    const auto finish = [&](auto vector, Vec sum) __attribute__((always_inline)) {
      vector.store(out, addend ? sum + vector.load(addend) : sum);
    };
#pragma GCC unroll 8
    for (size_t v = 0; v < vectors; ++v) {
      if (v + 1 < vectors || last >= lanes) {
        finish(FullVector{column + v * lanes}, sums[i][v]);
      } else {
        finish(PartialVector{column + v * lanes, last}, sums[i][v]);
      }
    }
  }
}

template <size_t rows, size_t vectors, Layout layout>
PLAIT_INLINE void narrow_tile(const Strip& strip, size_t at, Prefetcher& ahead) {
  if (strip.width - at > (vectors - 1) * lanes)
    return tile<rows, vectors, layout>(strip, at, ahead);
  if constexpr (vectors > 1) narrow_tile<rows, vectors - 1, layout>(strip, at, ahead);
}

template <size_t rows, Layout layout>
void run_strip(const Strip& strip, Prefetcher& ahead) {
  // Few rows take several panels at once, to have enough independent sums in flight.
  constexpr size_t vectors = rows == 1 ? 8 : rows == 2 ? 4 : panel_vectors;
  size_t at = 0;
  if constexpr (vectors > panel_vectors) {
    for (; at + vectors * lanes <= strip.width; at += vectors * lanes) {
      tile<rows, vectors, layout>(strip, at, ahead);
    }
  }
  for (; at < strip.width; at += panel_width)
    narrow_tile<rows, panel_vectors, layout>(strip, at, ahead);
}

template <Layout layout>
constexpr void (*strip_runners[])(const Strip&, Prefetcher&) = {
    run_strip<1, layout>, run_strip<2, layout>, run_strip<3, layout>,
    run_strip<4, layout>, run_strip<5, layout>, run_strip<6, layout>,
};

// Shares the last rows evenly between two tiles, since a tile of one or two rows is slow.
PLAIT_INLINE size_t next_tile_rows(size_t remaining) {
  return remaining <= tile_rows ? remaining : min(tile_rows, (remaining + 1) / 2);
}

}  // namespace
}  // namespace plait

// An optimizer's rule, in one pass over weights, gradient and state.
#pragma once

#include "backend/cpu/kernels/product/prefetcher.h"

namespace plait {
namespace {

struct VectorMath {
  using Number = Vec;
  static Vec square_root(Vec x) { return plait::square_root(x); }
  static Vec larger(Vec a, Vec b) { return plait::larger(a, b); }
  static Vec multiply_add(float a, Vec b, Vec c) { return multiply_add(splat(a), b, c); }
  static Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && PLAIT_LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && PLAIT_LANES == 4
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
  }
};

// Changes one vector of the state, and gives the new weights.
template <size_t rule>
PLAIT_INLINE Vec update_vector(const RuleSettings& c, const Update::Run& run, auto vector,
                               Vec gradient) {
  constexpr size_t states = update_rules[rule].states;
  Vec state[most_states];
  for (size_t i = 0; i != states; ++i) state[i] = vector.load(run.state[i]);
  const Vec updated =
      updated_weight<VectorMath>(Rule(rule), c, vector.load(run.weights), gradient, state);
  for (size_t i = 0; i != states; ++i) vector.store(run.state[i], state[i]);
  return updated;
}

template <size_t rule>
PLAIT_INLINE void prefetch_weights_and_state(const Update::Run& run, size_t at) {
  __builtin_prefetch(run.weights + at);
  for (size_t i = 0; i != update_rules[rule].states; ++i) __builtin_prefetch(run.state[i] + at);
}

template <size_t rule>
[[gnu::flatten]] void update(const Coefficients& coefficients, const Update::Run& given) {
  // Copies, so that the compiler need not reload them after every store.
  const RuleSettings c = settings_of(coefficients);
  const Update::Run run = given;
  for_each_vector(run.count, [&](auto vector) {
    constexpr size_t ahead = 256;
    // What follows one row of a table is seldom the next to be updated.
    prefetch_weights_and_state<rule>(run, vector.at + (run.count > ahead ? ahead : 0));
    if (run.gradient) __builtin_prefetch(run.gradient + vector.at + ahead);
    const Vec gradient = run.gradient ? vector.load(run.gradient) : Vec{};
    vector.store(run.updated, update_vector<rule>(c, run, vector, gradient));
  });
}

// A piece of a gradient that has been formed from its factors, and awaits its update.
struct GradientTile {
  static constexpr size_t most_rows = 4, vectors = most_rows * panel_vectors;

  Vec values[vectors];
  size_t start = 0, rows = 0, width = 0;
  size_t ahead = 0;  // From here to a tile that will be updated soon.
};

// Forms the next tile, with the bits that `multiply` gives. Between its steps it calls finish(i)
// for each vector of the last tile, so that the multipliers, the divider and memory work together.
PLAIT_INLINE void replace_tile(GradientTile& tile, const float* left, const float* panel,
                               size_t count, auto finish) {
  Vec sums[GradientTile::vectors] = {};
  for (size_t k = 0; k < count; ++k, left += GradientTile::most_rows, panel += panel_width) {
    if (k < GradientTile::vectors) finish(k);
#pragma GCC unroll 16
    for (size_t i = 0; i < GradientTile::vectors; ++i) {
      sums[i] += splat(left[i / panel_vectors]) * FullVector{i % panel_vectors * lanes}.load(panel);
    }
  }

#pragma GCC unroll 1
  for (size_t i = count; i < GradientTile::vectors; ++i) finish(i);
#pragma GCC unroll 16
  for (size_t i = 0; i < GradientTile::vectors; ++i) tile.values[i] = sums[i];
}

// As `update`, for a gradient that is formed a tile at a time, and never stored.
template <size_t rule>
[[gnu::flatten]] void update_from_factors(const Coefficients& coefficients,
                                          const Update::Run& given, const OuterProducts& factors,
                                          Window window, float* scratch) {
  constexpr size_t strip = 2048, ahead = 128, larger_than_caches = 1 << 20;
  constexpr size_t most_rows = GradientTile::most_rows;
  static_assert(strip * OuterProducts::most <= scratch_floats);
  const RuleSettings c = settings_of(coefficients);
  const Update::Run run = given;
  const size_t count = factors.count, columns = factors.columns;
  // Memory that is only written need not be read first.
  const bool streams =
      run.updated != run.weights && run.count >= larger_than_caches && columns % line_floats == 0;
  GradientTile tile;
  const auto finish = [&](size_t i) __attribute__((always_inline)) {
    const size_t row = i / panel_vectors, column = i % panel_vectors * lanes;
    const size_t at = tile.start + row * columns + column;
    prefetch_weights_and_state<rule>(run, at + tile.ahead);
    if (!streams) __builtin_prefetch(run.updated + at + tile.ahead);
    if (row >= tile.rows || column >= tile.width) return;
    if (column + lanes <= tile.width) [[likely]] {
      const Vec updated = update_vector<rule>(c, run, FullVector{at}, tile.values[i]);
      streams ? stream(run.updated + at, updated) : FullVector{at}.store(run.updated, updated);
    } else {
      const PartialVector rest{at, tile.width - column};
      rest.store(run.updated, update_vector<rule>(c, run, rest, tile.values[i]));
    }
  };
  for (size_t first = window.left; first < window.right; first += strip) {
    const size_t width = min(strip, window.right - first);
    pack_rows({Matrix::plain, count, columns, factors.right, columns},
              {0, count, first, first + width}, scratch);
    for (size_t top = window.top; top < window.bottom; top += most_rows) {
      const size_t rows = min(most_rows, window.bottom - top);
      float left[OuterProducts::most * most_rows];
      for (size_t k = 0; k < count; ++k) {
        const float* from = factors.left + k * factors.rows + top;
        for (size_t i = 0; i < most_rows; ++i) left[k * most_rows + i] = from[min(i, rows - 1)];
      }
      for (size_t at = 0; at < width; at += panel_width) {
        replace_tile(tile, left, scratch + at * count, count, finish);
        tile.start = top * columns + first + at;
        tile.rows = rows, tile.width = min(panel_width, width - at);
        tile.ahead = ahead + (at + ahead < width ? 0 : most_rows * columns - width);
      }
    }
  }
#pragma GCC unroll 1
  for (size_t i = 0; i < GradientTile::vectors; ++i) finish(i);
  if (streams) finish_streaming();
}

template <class Rules = std::make_index_sequence<std::size(update_rules)>>
struct EachRule;
template <size_t... rule>
struct EachRule<std::index_sequence<rule...>> {
  static constexpr UpdateKernels kernels[] = {{update<rule>, update_from_factors<rule>}...};
};

}  // namespace
}  // namespace plait

// What the integer formats' encoder and their products both do to numbers. None of it depends on
// the width of a vector, so every processor gives the same bits.
#pragma once

#include "backend/cpu/narrow/tiles.h"

namespace plait {
namespace {

constexpr size_t run_rows = NarrowMatrix::run_rows, run_vectors = run_rows / lanes;
constexpr size_t run_words = run_rows / 4;
constexpr size_t int4_group_lines = format_of(Storage::int4).group_words;
constexpr float largest_code = 127;
// Adding this rounds a float to a whole number, which then lies in the sum's low bits.
constexpr float rounder = 0x1.8p23f;

PLAIT_INLINE Vec rounded(Vec x) { return x + rounder - rounder; }

// Where a scale is zero or subnormal, all that it divides becomes zero.
PLAIT_INLINE float inverse_of(float scale) {
  return __builtin_fabsf(scale) >= __FLT_MIN__ ? 1 / scale : 0;
}

// Multiplies `count` vectors by the Hadamard matrix, lane by lane.
template <size_t count>
PLAIT_INLINE void rotate_vectors(Vec* x) {
#pragma GCC unroll 4
  for (size_t distance = count / 2; distance > 0; distance /= 2) {
#pragma GCC unroll 8
    for (size_t pair = 0; pair < count / 2; ++pair) {
      const size_t i = pair + (pair & -distance);
      const Vec a = x[i], b = x[i + distance];
      x[i] = a + b, x[i + distance] = a - b;
    }
  }
}

template <size_t distance = lanes / 2>
PLAIT_INLINE Vec rotate_lanes(Vec x) {
  const Vec other = shuffle<partner<distance>>(x, x, each_lane);
  const Vec signs = (lane_numbers() & int32_t(distance)) != 0 ? splat(-1) : splat(1);
#if defined(__AVX512F__)
  x = _mm512_fmadd_ps(x, signs, other);
#else
  x = x * signs + other;
#endif
  if constexpr (distance > 1) return rotate_lanes<distance / 2>(x);
  return x;
}

// Multiplies a run of neighbouring floats by the Hadamard matrix.
PLAIT_INLINE void rotate(Vec (&run)[run_vectors]) {
  rotate_vectors<run_vectors>(run);
#pragma GCC unroll 4
  for (size_t v = 0; v < run_vectors; ++v) run[v] = rotate_lanes(run[v]);
}

// The sum of `count` vectors, which it overwrites.
template <size_t count>
PLAIT_INLINE Vec sum_by_halves(Vec* x) {
#pragma GCC unroll 4
  for (size_t half = count / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) x[i] += x[i + half];
  }
  return x[0];
}

PLAIT_INLINE float total_by_halves(Vec x) {
  return across(x, [](Vec a, Vec b) { return a + b; });
}

// Turns the nibbles of one half of an int4 group into bytes, from the group's first word.
class Nibbles {
  using Halves = uint16_t __attribute__((vector_size(4 * lanes)));

 public:
  Nibbles() = default;
  PLAIT_INLINE Nibbles(Bits first_word, size_t half) : shift_(uint32_t(4 * half)) {
    const Bits both = half ? first_word >> 16 | (first_word & 0xffff0000)
                           : first_word << 16 | (first_word & 0xffff);
    step_ = Halves(both & 0x00ff00ff);
    base_ = Halves(both & 0xff00ff00) | Halves(both) >> 8;
  }

  PLAIT_INLINE Bits bytes(Bits words) const {
    return Bits(Halves(words >> shift_ & 0x0f0f0f0f) * step_ + base_);
  }

 private:
  uint32_t shift_;
  Halves step_, base_;
};

}  // namespace
}  // namespace plait

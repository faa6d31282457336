// exp, sigmoid and tanh on vectors, to within a few units in the last place.
#pragma once

#include "kernels/simd.h"

namespace plait {
namespace {

// e^x as 2^power * (1 + excess), with the excess small and accurate near zero.
struct Exponential {
  Ints power;
  Vec excess;

  PLAIT_INLINE explicit Exponential(Vec x) {
    constexpr float rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    constexpr float ln2_high = 0x1.62ep-1f, ln2_low = 3.19461849e-5f;
    const Vec shifted = x * 1.44269504f + rounder;
    const Vec whole = shifted - rounder;
    const Vec r = x - whole * ln2_high - whole * ln2_low;
    power = Ints(Bits(shifted) - Bits(splat(rounder)));
    // A minimax fit of (e^r - 1 - r) / r^2 on |r| <= ln(2) / 2.
    const Vec r2 = r * r;
    excess = r + r2 * ((0.499999981f + 0.166665432f * r) +
                       r2 * ((0.0416672017f + 0.00836658009f * r) + r2 * 0.0013882513f));
  }
};

PLAIT_INLINE Vec two_to(Ints power) { return Vec((Bits(power) + 127) << 23); }

// NaN passes through.
PLAIT_INLINE Vec clamp(Vec x, float low, float high) {
  return smaller(splat(high), larger(splat(low), x));
}

// For x up to 88, which spares the steps that guard against overflow.
PLAIT_INLINE Vec exp_bounded(Vec x) {
  const Exponential e(larger(splat(-88.0f), x));
  return (e.excess + 1) * two_to(e.power);
}

PLAIT_INLINE Vec exp(Vec x) {
  const Exponential e(clamp(x, -104, 89));
  const Ints half = e.power >> 1;
  return (e.excess + 1) * two_to(half) * two_to(e.power - half);
}

PLAIT_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp_bounded(smaller(splat(88), -x))); }

PLAIT_INLINE Vec tanh(Vec x) {
  const Exponential e(clamp(x + x, -20, 20));
  const Vec scale = two_to(e.power);
  const Vec less_one = scale * e.excess + (scale - 1);
  return less_one / (less_one + 2);
}

}  // namespace
}  // namespace plait

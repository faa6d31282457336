// exp, log and their relatives on vectors, to within a few units in the last place.
#pragma once

#include "backend/cpu/kernels/simd.h"

namespace plait {
namespace {

// e^x as 2^power * (1 + excess), with the excess small and accurate near zero.
struct Exponential {
  Bits exponent;  // Its low bits are the power plus 127, as a float stores it.
  Vec excess;

  PLAIT_INLINE explicit Exponential(Vec x) {
    // Adding it leaves the nearest integer in the low bits.
    constexpr float rounder = 0x1.8p23f + 127;
    constexpr float ln2_high = 0x1.62ep-1f, ln2_low = 3.19461849e-5f;
    const Vec shifted = x * 1.44269504f + rounder;
    const Vec whole = shifted - rounder;
    const Vec r = x - whole * ln2_high - whole * ln2_low;
    exponent = Bits(shifted);
    // A minimax fit of (e^r - 1 - r) / r^2 on |r| <= ln(2) / 2.
    const Vec r2 = r * r;
    excess = r + r2 * ((0.499999981f + 0.166665432f * r) +
                       r2 * ((0.0416672017f + 0.00836658009f * r) + r2 * 0.0013882513f));
  }

  // 2^power: zero if the power is -127, and infinite if it is 128.
  PLAIT_INLINE Vec scale() const { return Vec(exponent << 23); }
};

// NaN passes through.
PLAIT_INLINE Vec clamp(Vec x, float low, float high) {
  return smaller(splat(high), larger(splat(low), x));
}

// For x up to 88, which spares the steps that guard against overflow.
PLAIT_INLINE Vec exp_bounded(Vec x) {
  const Exponential e(larger(splat(-88.0f), x));
  return (e.excess + 1) * e.scale();
}

PLAIT_INLINE Vec exp(Vec x) {
  const Exponential e(clamp(x, -104, 89));
  // Each of two factors has half of the power, and so stays in range.
  const Bits twice_biased = e.exponent + 127, half = twice_biased >> 1;
  return (e.excess + 1) * Vec(half << 23) * Vec((twice_biased - half) << 23);
}

// Far below zero the exponential becomes infinite, and the result zero.
PLAIT_INLINE Vec sigmoid(Vec x) {
  const Exponential e(clamp(-x, -87, 89));
  return 1 / ((e.excess + 1) * e.scale() + 1);
}

PLAIT_INLINE Vec tanh(Vec x) {
  const Vec size = absolute(x);
  const Exponential e(smaller(splat(20), size + size));
  const Vec scale = e.scale();
  const Vec less_one = scale * e.excess + (scale - 1);
  // Near 1 it is the distance from 1 that must be accurate, since the derivative depends on it.
  const Ints near_one = size > 0.55f;
  const Vec ratio = (near_one ? splat(2) : less_one) / (less_one + 2);
  return Vec(Bits(near_one ? 1 - ratio : ratio) | (Bits(x) & 0x80000000));
}

// x is 2^power * (1 + f) with f near zero, and log(1 + f) is the series of 2 atanh(f / (2 + f)).
PLAIT_INLINE Vec log(Vec x) {
  constexpr int32_t root_of_half = 0x3f3504f3, smallest_normal = 0x800000;
  const Ints given = Ints(x), denormal = given < smallest_normal;
  // Arithmetic would flush a denormal to zero, but its bits are the number times 2^149.
  const Bits shifted = Bits(denormal ? __builtin_convertvector(given, Vec) : x) - root_of_half;
  const Vec power = __builtin_convertvector((Ints(shifted) >> 23) - (denormal & 149), Vec);
  const Vec f = Vec((shifted & 0x7fffff) + root_of_half) - 1;
  const Vec s = f / (2 + f), z = s * s;
  const Vec series = z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
  const Vec result = power * 0x1.62ep-1f + (f - (s * (f - series) - power * 3.19461849e-5f));
  const Vec edge = (Bits(x) << 1) == 0 ? splat(-infinity)
                   : given < 0         ? splat(__builtin_nanf(""))
                                       : x;
  return ((given > 0) & (x < infinity)) ? result : edge;
}

// For positive x it is t exp(-x^2) times a least-squares polynomial in t = 1 / (1 + x / 2).
PLAIT_INLINE Vec erfc(Vec x) {
  constexpr float fit[] = {1.97709434e-5f,  -2.6364322e-4f, 3.69537747e-4f, 1.52032261e-3f,
                           -3.22117951e-3f, -0.0107511082f, 0.0182186936f,  0.139735755f,
                           0.343580419f,    0.510791357f};
  const Vec t = 2 / (2 + absolute(x)), centred = 2 * t - 1;
  Vec polynomial{};
#pragma GCC unroll 10
  for (float coefficient : fit) polynomial = polynomial * centred + coefficient;
  const Vec tail = t * polynomial * exp_bounded(-x * x);
  return x < 0 ? 2 - tail : tail;
}

}  // namespace
}  // namespace plait

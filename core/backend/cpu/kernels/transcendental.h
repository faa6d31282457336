// exp, log, sin and their relatives on vectors, to within a few units in the last place.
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

// Half of the scale is used, since the whole would overflow before the result does.
PLAIT_INLINE Vec expm1(Vec x) {
  const Exponential e(clamp(x, -20, 89));
  const Vec half = Vec((e.exponent - 1) << 23);
  return 2 * (half * e.excess + (half - 0.5f));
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
  return Vec(Bits(near_one ? 1 - ratio : ratio) | sign_bit(x));
}

// x is 2^power * (1 + f) with f near zero, and log(1 + f) is the series of 2 atanh(f / (2 + f)).
// If `rest` is given, it is what x lost when it was rounded.
PLAIT_INLINE Vec log(Vec x, auto... rest) {
  constexpr int32_t root_of_half = 0x3f3504f3, smallest_normal = 0x800000;
  const Ints given = Ints(x), denormal = given < smallest_normal;
  // Arithmetic would flush a denormal to zero, but its bits are the number times 2^149.
  const Bits shifted = Bits(denormal ? __builtin_convertvector(given, Vec) : x) - root_of_half;
  const Vec power = __builtin_convertvector((Ints(shifted) >> 23) - (denormal & 149), Vec);
  [[maybe_unused]] const Vec unscale = Vec(Bits(splat(1)) - (shifted & 0xff800000));
  const Vec f =
      ((Vec((shifted & 0x7fffff) + root_of_half) - 1) + ... + (rest * larger(unscale, Vec{})));
  const Vec s = f / (2 + f), z = s * s;
  const Vec series = z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
  const Vec result = power * 0x1.62ep-1f + (f - (s * (f - series) - power * 3.19461849e-5f));
  const Vec edge = (Bits(x) << 1) == 0 ? splat(-infinity)
                   : given < 0         ? splat(__builtin_nanf(""))
                                       : x;
  return ((given > 0) & (x < infinity)) ? result : edge;
}

PLAIT_INLINE Vec log1p(Vec x) { return log(x + 1, x - ((x + 1) - 1)); }

// erfc(x) exp(x^2), for positive x. It is t times a least-squares polynomial in t = 1 / (1 + x /
// 2).
PLAIT_INLINE Vec scaled_erfc(Vec x) {
  constexpr float fit[] = {1.97709434e-5f,  -2.6364322e-4f, 3.69537747e-4f, 1.52032261e-3f,
                           -3.22117951e-3f, -0.0107511082f, 0.0182186936f,  0.139735755f,
                           0.343580419f,    0.510791357f};
  const Vec t = 2 / (2 + x), centred = 2 * t - 1;
  Vec polynomial = splat(fit[0]);
#pragma GCC unroll 9
  for (size_t k = 1; k < 10; ++k) polynomial = polynomial * centred + fit[k];
  return t * polynomial;
}

// Near zero, 1 - erfc(x) would lose digits, so a least-squares polynomial takes over.
PLAIT_INLINE Vec erf(Vec x) {
  constexpr float fit[] = {-8.05351641e-4f, 5.192935e-3f,  -0.0268560595f,
                           0.112836344f,    -0.376126298f, 1.12837917f};
  const Vec square = x * x, far = 1 - scaled_erfc(absolute(x)) * exp_bounded(-square);
  Vec near = splat(8.00598272e-5f);
#pragma GCC unroll 6
  for (float coefficient : fit) near = near * square + coefficient;
  return square < 1 ? near * x : Vec(Bits(far) | sign_bit(x));
}

// Puts function(a, b) in the lanes that a vector's method does not cover. A lane's result depends
// on that lane alone.
[[gnu::noinline, gnu::cold]] Vec mend_lanes(Vec result, uint32_t wrong, Vec a, Vec b,
                                            float (*function)(float, float)) {
  for (size_t lane = 0; lane < lanes; ++lane) {
    if (wrong >> lane & 1) result[lane] = function(a[lane], b[lane]);
  }
  return result;
}
PLAIT_INLINE Vec where_valid(Ints valid, Vec result, Vec a, Vec b, float (*other)(float, float)) {
  const uint32_t wrong = lane_bits(~valid);
  return wrong ? mend_lanes(result, wrong, a, b, other) : result;
}

// Adding one of these to a small number leaves the nearest integer in the low bits.
constexpr float float_rounder = 0x1.8p23f;
constexpr double double_rounder = 0x1.8p52;

PLAIT_INLINE Vec floor(Vec x) {
  const Vec size = absolute(x), nearest = Vec(Bits((size + 0x1p23f) - 0x1p23f) | sign_bit(x));
  return size < 0x1p23f ? (nearest > x ? nearest - 1 : nearest) : x;
}

// The sine, or the cosine, which is a quarter turn ahead. The angle is measured from the nearest
// quarter turn, in doubles, and Taylor's series does the rest.
template <bool cosine>
PLAIT_INLINE Vec sine(Vec x) {
  const auto nearest = [](auto x) {
    return (x * 0.6366197723675814 + double_rounder) - double_rounder;
  };
  const auto beyond = [=](auto x) {
    return (x - nearest(x) * 0x1.921fb54p0) - nearest(x) * 9.920935796805404e-10;
  };
  const Bits quarter = Bits(in_doubles(nearest, x) + float_rounder) + uint32_t(cosine);
  const Vec r = in_doubles(beyond, x), z = r * r;
  const Vec odd =
      r * (1 + z * (-1.0f / 6 + z * (1.0f / 120 + z * (-1.0f / 5040 + z * (1.0f / 362880)))));
  const Vec even =
      1 +
      z * (-0.5f + z * (1.0f / 24 + z * (-1.0f / 720 + z * (1.0f / 40320 - z * (1.0f / 3628800)))));
  const Vec result = Vec(Bits((quarter & 1) == 0 ? odd : even) ^ (quarter & 2) << 30);
  return where_valid(absolute(x) < 6e6f, result, x, x,
                     [](float v, float) { return cosine ? __builtin_cosf(v) : __builtin_sinf(v); });
}

// 2^(b log2(size)), in doubles, so that a result that a float can hold comes out exactly.
PLAIT_INLINE Vec power_by_logarithm(Vec size, Vec b) {
  constexpr int32_t root_of_half = 0x3f3504f3;
  const Bits shifted = Bits(size) - root_of_half;
  const Vec whole =
      size == 0 ? splat(-infinity) : __builtin_convertvector(Ints(shifted) >> 23, Vec);
  const auto raise = [](auto near_one, auto whole, auto b) __attribute__((always_inline)) {
    using Words = uint64_t __attribute__((vector_size(sizeof(Vec))));
    constexpr double ln2 = 0.6931471805599453;
    // The series of atanh and of exp have their terms in pairs, which do not wait for each other.
    const HalfInDoubles zero{}, s = (near_one - 1) / (near_one + 1), z = s * s, z2 = z * z;
    const HalfInDoubles series =
        (1 + z * (1.0 / 3)) +
        z2 * ((1.0 / 5 + z * (1.0 / 7)) + z2 * ((1.0 / 9 + z * (1.0 / 11)) + z2 * (1.0 / 13)));
    HalfInDoubles y = b * (whole + s * (2 / ln2) * series);
    y = y < -200 ? zero - 200 : y, y = y > 200 ? zero + 200 : y;
    const HalfInDoubles rounded = y + double_rounder, r = (y - (rounded - double_rounder)) * ln2;
    const HalfInDoubles r2 = r * r, r4 = r2 * r2;
    const HalfInDoubles exponential =
        ((1 + r) + r2 * (0.5 + r * (1.0 / 6))) +
        r4 * (((1.0 / 24 + r * (1.0 / 120)) + r2 * (1.0 / 720 + r * (1.0 / 5040))) +
              r4 * (1.0 / 40320 + r * (1.0 / 362880)));
    return HalfInDoubles(Words(exponential) + (Words(rounded) << 52));
  };
  return in_doubles(raise, Vec((shifted & 0x7fffff) + root_of_half), whole, b);
}

// The usual exponents, which are multiples of a half below 4, take a few products and a root.
PLAIT_INLINE Vec power(Vec a, Vec b) {
  // The root of minus zero would be negative, and that of minus infinity NaN.
  const auto root = [=] { return square_root(a == -infinity ? -a : a + 0.0f); };
  if (!lane_bits(b != b[0])) {  // The commonest, with the bits that the rest would give.
    if (b[0] == 2 || b[0] == 3) return b[0] == 2 ? a * a : a * (a * a);
    if (b[0] == 0.5f || b[0] == -0.5f) return b[0] > 0 ? root() : 1 / root();
    if (b[0] == 1) return a;
  }
  const Vec doubled = absolute(b + b), rounded = smaller(doubled, splat(8)) + float_rounder;
  const Ints is_usual = smaller(rounded - float_rounder, splat(7)) == doubled;
  Vec result{};
  if (lane_bits(is_usual)) {
    const Bits halves = Bits(rounded);
    result = ((halves & 2) == 0 ? splat(1) : a) * ((halves & 4) == 0 ? splat(1) : a * a);
    if (const Ints has_root = (halves & 1) != 0; lane_bits(has_root)) {
      result = has_root ? absolute(result) * root() : result;
    }
    if (lane_bits(b < 0)) result = b < 0 ? 1 / result : result;
    if (!lane_bits(~is_usual)) return result;
  }
  Vec other = power_by_logarithm(absolute(a), b);
  if (lane_bits(Ints(a) < 0)) {
    other = floor(b * 0.5f) == b * 0.5f ? other
            : floor(b) == b             ? Vec(Bits(other) | sign_bit(a))
            : a < 0                     ? splat(__builtin_nanf(""))
                                        : other;
  }
  other = where_valid(absolute(a) + absolute(b) < infinity, other, a, b,
                      [](float a, float b) { return __builtin_powf(a, b); });
  return is_usual ? result : other;
}

}  // namespace
}  // namespace plait

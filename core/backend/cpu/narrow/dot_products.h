// All that the narrow kernels ask of an instruction set. Each function works lane by lane, on the
// elements that a 32-bit word holds.
#pragma once

#include "backend/cpu/kernels/simd.h"

namespace plait {
namespace {

using Shorts = int16_t __attribute__((vector_size(4 * lanes)));

// sums + a[0] * b[0] + a[1] * b[1], for bfloat16 elements.
PLAIT_INLINE Vec dot_bfloat16(Vec sums, Bits a, Bits b) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && PLAIT_LANES == 4
  return vbfdotq_f32(sums, bfloat16x8_t(a), bfloat16x8_t(b));
#else
  return sums + Vec(a & 0xffff0000) * Vec(b & 0xffff0000) + Vec(a << 16) * Vec(b << 16);
#endif
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr int32_t excess_of_weights = 128;
#else
constexpr int32_t excess_of_weights = 0;
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool has_int8_dot = true;
#else
constexpr bool has_int8_dot = false;
#endif

// For each half of a word, x[0] * w[0] + x[1] * w[1]. The bytes of `x` are signed, and those of `w`
// are not. The sum must fit 16 bits.
PLAIT_INLINE Shorts pair_products(Bits x, Bits w) {
#if defined(__AVX2__) && PLAIT_LANES == 8
  return Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(x)));
#else
  return (Shorts(x << 8) >> 8) * (Shorts(w) & 0xff) + (Shorts(x) >> 8) * (Shorts(w >> 8) & 0xff);
#endif
}

// a[0] * b[0] + a[1] * b[1], for the halves of a word.
PLAIT_INLINE Ints dot_int16(Shorts a, Shorts b) {
#if defined(__AVX2__) && PLAIT_LANES == 8
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__) && PLAIT_LANES == 4
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto low = [](Shorts halves) { return Ints(Bits(halves) << 16) >> 16; };
  return low(a) * low(b) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

// sums + x[0] * w[0] + ... + x[3] * w[3]. The bytes of `x` are from -127 to 127, and those of `w`
// are codes plus 128. Each counts as its code plus `excess_of_weights`.
PLAIT_INLINE Ints dot_int8(Ints sums, Bits x, Bits w) {
#if defined(__AVX512VNNI__) && PLAIT_LANES == 16
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(w), __m512i(x)));
#elif defined(__AVXVNNI__) && PLAIT_LANES == 8
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(w), __m256i(x)));
#else
  const Bits codes = w ^ 0x80808080;
#if defined(__ARM_FEATURE_DOTPROD) && PLAIT_LANES == 4
  return vdotq_s32(sums, int8x16_t(codes), int8x16_t(x));
#elif defined(__AVX2__) && PLAIT_LANES == 8
  // One side must be unsigned, so the codes' signs move to `x`. No pair then overflows 16 bits.
  const auto sizes = Bits(_mm256_abs_epi8(__m256i(codes)));
  const auto signed_x = Bits(_mm256_sign_epi8(__m256i(x), __m256i(codes)));
  return sums + dot_int16(pair_products(signed_x, sizes), Shorts{} + 1);
#else
  const auto even = [](Bits bytes) { return Shorts(bytes << 8) >> 8; };
  const auto odd = [](Bits bytes) { return Shorts(bytes) >> 8; };
  return sums + dot_int16(even(x) * even(codes) + odd(x) * odd(codes), Shorts{} + 1);
#endif
#endif
}

}  // namespace
}  // namespace plait

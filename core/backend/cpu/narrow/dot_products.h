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

// For each half of a word, a[0] * b[0] + a[1] * b[1]. The bytes of `a` are from 0 to 127, and those
// of `b` are signed.
PLAIT_INLINE Shorts pair_products(Bits a, Bits b) {
#if defined(__AVX2__) && PLAIT_LANES == 8
  return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#else
  return (Shorts(a) & 0xff) * (Shorts(b) << 8 >> 8) + (Shorts(a) >> 8) * (Shorts(b) >> 8);
#endif
}

// Keeps the compiler from regrouping a chain of additions, which would overflow the registers.
PLAIT_INLINE Shorts in_order(Shorts sum) {
#if defined(__AVX2__) && PLAIT_LANES == 8
  asm("" : "+x"(sum));
#endif
  return sum;
}

// Adds the two halves of each word.
PLAIT_INLINE Ints add_halves(Shorts halves) {
#if defined(__AVX2__) && PLAIT_LANES == 8
  return Ints(_mm256_madd_epi16(__m256i(halves), _mm256_set1_epi16(1)));
#else
  return (Ints(halves) << 16 >> 16) + (Ints(halves) >> 16);
#endif
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool has_int8_dot = true;
#else
constexpr bool has_int8_dot = false;
#endif

// sums + a[0] * b[0] + ... + a[3] * b[3], for the same bytes as `pair_products` takes.
PLAIT_INLINE Ints dot_int8(Ints sums, Bits a, Bits b) {
#if defined(__AVX512VNNI__) && PLAIT_LANES == 16
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__) && PLAIT_LANES == 8
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#elif defined(__ARM_FEATURE_DOTPROD) && PLAIT_LANES == 4
  return vdotq_s32(sums, int8x16_t(a), int8x16_t(b));
#else
  return sums + add_halves(pair_products(a, b));
#endif
}

}  // namespace
}  // namespace plait

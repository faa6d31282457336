// A vector of floats as wide as the instruction set being compiled for.
// Everything in the kernels has internal linkage, for the reason that kernels.h gives.
#pragma once

#include <utility>

#include "backend/cpu/kernels/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define PLAIT_INLINE [[gnu::always_inline]] inline

// GCC interleaves independent chains of instructions only if it is asked to.
#if defined(__clang__)
#define PLAIT_INTERLEAVED
#define PLAIT_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
// Before a loop whose turns do not depend on each other, whatever its pointers are.
#define PLAIT_INDEPENDENT _Pragma("GCC ivdep")
#define PLAIT_INTERLEAVED \
  [[gnu::optimize("schedule-insns", "sched-pressure", "fp-contract=fast"), gnu::noinline]]
#endif

namespace plait {
namespace {

constexpr size_t lanes = PLAIT_LANES, line_floats = 16;

using Vec = float __attribute__((vector_size(4 * lanes)));
using Quad = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));
using Bits = uint32_t __attribute__((vector_size(4 * lanes)));

constexpr float infinity = __builtin_inff();

PLAIT_INLINE size_t min(size_t a, size_t b) { return a < b ? a : b; }
PLAIT_INLINE Vec splat(float x) { return x - Vec{}; }
PLAIT_INLINE Vec absolute(Vec x) { return Vec(Bits(x) & 0x7fffffff); }
PLAIT_INLINE Bits sign_bit(Vec x) { return Bits(x) & 0x80000000; }

PLAIT_INLINE Ints lane_numbers() {
  Ints numbers;
  for (size_t lane = 0; lane < lanes; ++lane) numbers[lane] = int32_t(lane);
  return numbers;
}

// A whole vector, at some offset into each array of a loop.
struct FullVector {
  typedef Vec Unaligned __attribute__((aligned(4)));

  size_t at;

  PLAIT_INLINE Vec load(const float* from) const {
    return *reinterpret_cast<const Unaligned*>(from + at);
  }
  PLAIT_INLINE void store(float* to, Vec v) const { *reinterpret_cast<Unaligned*>(to + at) = v; }
  PLAIT_INLINE Vec or_else(Vec v, float) const { return v; }
};

// Fewer elements than a vector holds, at the end of a loop. The other lanes load as zero and are
// not stored.
struct PartialVector {
  size_t at;
  size_t count;

  PLAIT_INLINE Ints mask() const { return lane_numbers() < int32_t(count); }
  PLAIT_INLINE Vec or_else(Vec v, float filler) const { return mask() ? v : splat(filler); }

#if defined(__AVX512F__)
  PLAIT_INLINE Vec load(const float* from) const {
    return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from + at);
  }
  PLAIT_INLINE void store(float* to, Vec v) const {
    _mm512_mask_storeu_ps(to + at, __mmask16((1u << count) - 1), v);
  }
#else
  PLAIT_INLINE Vec load(const float* from) const {
#if defined(__AVX2__) && PLAIT_LANES == 8
    return _mm256_maskload_ps(from + at, __m256i(mask()));
#else
    Vec v{};
    for (size_t lane = 0; lane < count; ++lane) v[lane] = from[at + lane];
    return v;
#endif
  }
  // Piece by piece: AVX2's masked store is slower than this on AMD processors.
  PLAIT_INLINE void store(float* to, Vec v) const {
    to += at;
#if PLAIT_LANES == 16
    for (size_t lane = 0; lane < count; ++lane) to[lane] = v[lane];
#else
    Quad quad = __builtin_shufflevector(v, v, 0, 1, 2, 3);
    if (count & 4) {
      __builtin_memcpy(to, &quad, sizeof quad);
      quad = __builtin_shufflevector(v, v, lanes - 4, lanes - 3, lanes - 2, lanes - 1);
      to += 4;
    }
    if (count & 2) to[0] = quad[0], to[1] = quad[1];
    if (count & 1) to[count & 2] = count & 2 ? quad[2] : quad[0];
#endif
  }
#endif
};

// Up to a whole vector's worth of elements.
struct AnyVector {
  size_t count;

  PLAIT_INLINE Vec load(const float* from) const {
    return count == lanes ? FullVector{0}.load(from) : PartialVector{0, count}.load(from);
  }
  PLAIT_INLINE void store(float* to, Vec v) const {
    count == lanes ? FullVector{0}.store(to, v) : PartialVector{0, count}.store(to, v);
  }
  PLAIT_INLINE Vec or_else(Vec v, float filler) const {
    return PartialVector{0, count}.or_else(v, filler);
  }
};

// Calls body(FullVector) over `count` elements, and body(PartialVector) for what is left.
template <class Body>
PLAIT_INLINE void for_each_vector(size_t count, Body body) {
  size_t at = 0;
  for (; at + lanes <= count; at += lanes) body(FullVector{at});
  if (at < count) body(PartialVector{at, count - at});
}

// The same for a body that may run twice on an element: its last vector overlaps the one before,
// which is quicker than a partial one.
template <class Body>
PLAIT_INLINE void cover_with_vectors(size_t count, Body body) {
  if (count < lanes) return body(PartialVector{0, count});
  for (size_t at = 0; at < count; at += lanes) body(FullVector{min(at, count - lanes)});
}

// GCC would otherwise load it again for each use.
PLAIT_INLINE void keep_in_register([[maybe_unused]] Vec& v) {
#if defined(__AVX512F__) || (defined(__AVX2__) && PLAIT_LANES == 8)
  asm("" : "+v"(v));
#endif
}

// Starts to bring these floats into the cache.
PLAIT_INLINE void fetch(const float* from, size_t count) {
  for (size_t at = 0; at < count; at += line_floats) __builtin_prefetch(from + at);
}

PLAIT_INLINE void store_or_add(Destination to, auto vector, Vec v) {
  vector.store(to.data, to.overwrite ? v : vector.load(to.data) + v);
}

// Stores at an aligned address, past the caches. Other threads see it after `finish_streaming`.
PLAIT_INLINE void stream(float* to, Vec v) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, v);
#elif defined(__AVX2__) && PLAIT_LANES == 8
  _mm256_stream_ps(to, v);
#else
  FullVector{0}.store(to, v);
#endif
}

PLAIT_INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

PLAIT_INLINE Vec by_lane(Vec x, auto function) {
  for (size_t lane = 0; lane < lanes; ++lane) x[lane] = function(x[lane]);
  return x;
}

// A bit for each lane of a mask, the first lane's lowest.
PLAIT_INLINE uint32_t lane_bits(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__) && PLAIT_LANES == 8
  return uint32_t(_mm256_movemask_ps(__m256(mask)));
#elif defined(__x86_64__) && PLAIT_LANES == 4
  return uint32_t(_mm_movemask_ps(__m128(mask)));
#elif defined(__aarch64__) && PLAIT_LANES == 4
  return vaddvq_u32(uint32x4_t(mask & Ints{1, 2, 4, 8}));
#else
  uint32_t bits = 0;
  for (size_t lane = 0; lane < lanes; ++lane) bits |= mask[lane] & 1u << lane;
  return bits;
#endif
}

// Both give `b` if either is NaN, as the x86 instructions do.
#if defined(__AVX512F__)
PLAIT_INLINE Vec larger(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
PLAIT_INLINE Vec smaller(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__) && PLAIT_LANES == 8
PLAIT_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
PLAIT_INLINE Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
PLAIT_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
PLAIT_INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
#endif

PLAIT_INLINE Vec square_root(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__) && PLAIT_LANES == 8
  return _mm256_sqrt_ps(x);
#elif defined(__x86_64__) && PLAIT_LANES == 4
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__) && PLAIT_LANES == 4
  return vsqrtq_f32(x);
#else
  return by_lane(x, [](float v) { return __builtin_sqrtf(v); });
#endif
}

// Adds a vector's groups of four lanes together.
PLAIT_INLINE Quad fold(Vec v) {
#if PLAIT_LANES == 16
  const auto half = __builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7) +
                    __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15);
#else
  const Vec half = v;
#endif
#if PLAIT_LANES >= 8
  return __builtin_shufflevector(half, half, 0, 1, 2, 3) +
         __builtin_shufflevector(half, half, 4, 5, 6, 7);
#else
  return half;
#endif
}

PLAIT_INLINE float total(Vec v) {
  const Quad quad = fold(v);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

PLAIT_INLINE void transpose(Quad (&rows)[4]) {
  const Quad ab_low = __builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5);
  const Quad ab_high = __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7);
  const Quad cd_low = __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5);
  const Quad cd_high = __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7);
  rows[0] = __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5);
  rows[1] = __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7);
  rows[2] = __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5);
  rows[3] = __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7);
}

// Lane i of the result is lane pick(i) of `a` and `b` laid end to end.
template <auto pick, class V, size_t... lane>
PLAIT_INLINE auto shuffle(V a, V b, std::index_sequence<lane...>) {
  return __builtin_shufflevector(a, b, pick(lane)...);
}
constexpr std::make_index_sequence<lanes> each_lane;

template <size_t distance>
constexpr size_t partner(size_t lane) {
  return lane ^ distance;
}
template <size_t distance>
constexpr size_t first_blocks(size_t lane) {
  return lane & distance ? lanes + lane - distance : lane;
}
template <size_t distance>
constexpr size_t second_blocks(size_t lane) {
  return first_blocks<distance>(lane) + distance;
}

template <size_t distance = lanes / 2>
PLAIT_INLINE float across(Vec v, auto combine) {
  if constexpr (distance == 0) {
    return v[0];
  } else {
    return across<distance / 2>(combine(v, shuffle<partner<distance>>(v, v, each_lane)), combine);
  }
}

PLAIT_INLINE float largest_lane(Vec v) {
  return across(v, [](Vec a, Vec b) { return larger(a, b); });
}

using HalfInDoubles = double __attribute__((vector_size(4 * lanes)));

// A vector in double precision, as two halves that each fill a register.
struct InDoubles {
  using Whole = double __attribute__((vector_size(8 * lanes)));
  using Half = float __attribute__((vector_size(2 * lanes)));
  static constexpr std::make_index_sequence<lanes / 2> each_of_half{};
  template <size_t start>
  static constexpr size_t from(size_t lane) {
    return start + lane;
  }

  PLAIT_INLINE explicit InDoubles(Vec v) {
    const Whole whole = __builtin_convertvector(v, Whole);
    first = shuffle<from<0>>(whole, whole, each_of_half);
    second = shuffle<from<lanes / 2>>(whole, whole, each_of_half);
  }
  PLAIT_INLINE static Vec rounded(HalfInDoubles first, HalfInDoubles second) {
    return shuffle<from<0>>(__builtin_convertvector(first, Half),
                            __builtin_convertvector(second, Half), each_lane);
  }

  HalfInDoubles first, second;
};

// function(x...), computed in double precision and then rounded.
PLAIT_INLINE Vec in_doubles(auto function, auto... x) {
  return InDoubles::rounded(function(InDoubles(x).first...), function(InDoubles(x).second...));
}

// Transposes a square of vectors, by swapping ever smaller blocks across the diagonal.
template <size_t distance = lanes / 2, class V>
PLAIT_INLINE void transpose_square(V (&rows)[lanes]) {
#pragma GCC unroll 16
  for (size_t i = 0; i < lanes; ++i) {
    if (i & distance) continue;
    const V a = rows[i], b = rows[i | distance];
    rows[i] = shuffle<first_blocks<distance>>(a, b, each_lane);
    rows[i | distance] = shuffle<second_blocks<distance>>(a, b, each_lane);
  }
  if constexpr (distance > 1) transpose_square<distance / 2>(rows);
}

// Gives store(j, column j) the first `columns` columns of the square whose rows are load(i). The
// rows from `rows` on are zeros.
PLAIT_INLINE void transpose_part(size_t rows, size_t columns, auto load, auto store) {
  using V = decltype(load(0));
  V square[lanes];
#pragma GCC unroll 16
  for (size_t i = 0; i < lanes; ++i) square[i] = i < rows ? load(i) : V{};
  transpose_square(square);
#pragma GCC unroll 16
  for (size_t j = 0; j < lanes; ++j) {
    if (j < columns) store(j, square[j]);
  }
}

using FourDoubles = double __attribute__((vector_size(32)));
PLAIT_INLINE FourDoubles widened(Quad v) { return __builtin_convertvector(v, FourDoubles); }
PLAIT_INLINE double total_in_doubles(FourDoubles v) { return (v[0] + v[2]) + (v[1] + v[3]); }

// Sums term(vector) over `count` elements: in floats within a block, and in doubles across them.
template <class Term>
PLAIT_INLINE double sum_of(size_t count, Term term) {
  constexpr size_t chains = 4, block = 8 * chains * lanes;
  const auto block_sum = [&](size_t at, size_t end) __attribute__((always_inline)) {
    Vec partial[chains] = {};
    for (; at + chains * lanes <= end; at += chains * lanes) {
#pragma GCC unroll 4
      for (size_t chain = 0; chain < chains; ++chain) {
        partial[chain] += term(FullVector{at + chain * lanes});
      }
    }
    for (; at + lanes <= end; at += lanes) partial[0] += term(FullVector{at});
    if (const PartialVector rest{at, end - at}; at < end) partial[1] += rest.or_else(term(rest), 0);
    return (partial[0] + partial[1]) + (partial[2] + partial[3]);
  };
  FourDoubles sums{};
  for (size_t at = 0; at < count; at += block) {
    sums += widened(fold(block_sum(at, min(count, at + block))));
  }
  return total_in_doubles(sums);
}

}  // namespace
}  // namespace plait

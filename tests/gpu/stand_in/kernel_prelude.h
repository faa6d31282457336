// What lets the host's compiler build the kernels. A phase is a loop over a block's threads.
#pragma once

extern "C" {
unsigned stand_in_block();
unsigned stand_in_barrier();  // Gives a random number.
void stand_in_next_thread();

unsigned atomicCAS(unsigned*, unsigned, unsigned);
float fabsf(float), sqrtf(float), expf(float), logf(float), tanhf(float), erfcf(float), erff(float),
    expm1f(float), log1pf(float), lgammaf(float), sinf(float), cosf(float), floorf(float),
    powf(float, float), fmodf(float, float), fmaxf(float, float), copysignf(float, float);
double sqrt(double), log(double), round(double);
}

inline float fmaf(float a, float b, float c) { return float(double(a) * b + c); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

#define __forceinline__ inline
#define __shared__

#define PLAIT_KERNEL(name, Argument)                                                             \
  static void name##_block(const Argument given);                                                \
  extern "C" {                                                                                   \
  unsigned name##_argument_size = sizeof(Argument);                                              \
  [[gnu::no_sanitize_thread]] void name##_entry(const Argument* given) { name##_block(*given); } \
  }                                                                                              \
  [[gnu::noipa]] static void name##_block(const Argument given)

constexpr unsigned stand_in_threads = 128;

inline unsigned block_number() { return stand_in_block(); }

template <class Phase>
void each_thread(Phase phase) {
  const unsigned random = stand_in_barrier(), odd_step = random / stand_in_threads | 1;
  for (unsigned at = 0; at < stand_in_threads; ++at) {
    stand_in_next_thread();
    phase((random + at * odd_step) % stand_in_threads);
  }
  stand_in_barrier();
}

template <class T>
struct PerThread {
  T& operator[](unsigned thread) { return all[thread]; }
  T all[stand_in_threads];
};

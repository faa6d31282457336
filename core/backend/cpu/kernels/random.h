// Random numbers as a function of a key and a position, so that no order of work changes them.
#pragma once

#include "backend/cpu/kernels/simd.h"

namespace plait {
namespace {

// MurmurHash3's finaliser.
PLAIT_INLINE Bits scramble(Bits x) {
  x = (x ^ (x >> 16)) * 0x85ebca6b;
  x = (x ^ (x >> 13)) * 0xc2b2ae35;
  return x ^ (x >> 16);
}

// In [0, 1).
PLAIT_INLINE Vec draw(uint64_t key, size_t at) {
  const Bits position = Bits(lane_numbers()) + uint32_t(at);
  const Bits bits = scramble(scramble(position + uint32_t(key)) ^ uint32_t(key >> 32));
  return __builtin_convertvector(Ints(bits >> 8), Vec) * 0x1p-24f;
}

void uniform(uint64_t key, float* y, size_t count) {
  for_each_vector(count, [=](auto vector) { vector.store(y, draw(key, vector.at)); });
}

}  // namespace
}  // namespace plait

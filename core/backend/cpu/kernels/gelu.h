// GELU and its slope.
#pragma once

#include "backend/cpu/kernels/transcendental.h"

namespace plait {
namespace {

// The standard normal distribution.
struct Normal {
  PLAIT_INLINE explicit Normal(Vec x) {
    const Vec bell = exp_bounded(-0.5f * x * x);
    const Vec tail = 0.5f * scaled_erfc(0.707106781f * absolute(x)) * bell;
    distribution = x < 0 ? tail : 1 - tail, density = 0.398942280f * bell;
  }

  Vec distribution, density;
};

PLAIT_INLINE Vec gelu_slope(Vec x) {
  const Normal normal(x);
  return normal.distribution + x * normal.density;
}

#if defined(__AVX512F__) && PLAIT_LANES == 16
// Around each of 0, 1/4, ... 31/4, a polynomial for the normal distribution's tail, fitted to its
// relative error by least squares. A row has one power's coefficients, from the fifth down.
alignas(Vec) constexpr float tail_pieces[6][2 * lanes] = {
    {-9.868e-3f,  -8.431e-3f,  -4.548e-3f,  1.691e-4f,  4.036e-3f,  5.973e-3f,  5.844e-3f,
     4.284e-3f,   2.228e-3f,   4.490e-4f,   -6.705e-4f, -1.121e-3f, -1.103e-3f, -8.599e-4f,
     -5.739e-4f,  -3.387e-4f,  -1.798e-4f,  -8.673e-5f, -3.829e-5f, -1.554e-5f, -5.819e-6f,
     -2.016e-6f,  -6.473e-7f,  -1.93e-7f,   -5.348e-8f, -1.38e-8f,  -3.316e-9f, -7.43e-10f,
     -1.553e-10f, -3.031e-11f, -5.524e-12f, -9.408e-13f},
    {-1.9973e-5f, -1.1786e-2f, -2.0099e-2f, -2.2867e-2f, -2.0117e-2f, -1.3661e-2f, -6.0864e-3f,
     3.6271e-4f,  4.4678e-3f,  6.1141e-3f,  5.9221e-3f,  4.7512e-3f,  3.3264e-3f,  2.0823e-3f,
     1.1814e-3f,  6.1251e-4f,  2.9186e-4f,  1.2832e-4f,  5.2206e-5f,  1.9699e-5f,  6.9058e-6f,
     2.2523e-6f,  6.8424e-7f,  1.9379e-7f,  5.1210e-8f,  1.2635e-8f,  2.9121e-9f,  6.2732e-10f,
     1.2636e-10f, 2.3808e-11f, 4.1973e-12f, 6.9259e-13f},
    {6.64918e-2f,   6.04164e-2f,  4.40076e-2f,  2.19574e-2f,   -3.03564e-7f,  -1.71233e-2f,
     -2.69825e-2f,  -2.96574e-2f, -2.69950e-2f, -2.14901e-2f,  -1.53371e-2f,  -9.94607e-3f,
     -5.90920e-3f,  -3.23390e-3f, -1.63638e-3f, -7.67704e-4f,  -3.34623e-4f,  -1.35727e-4f,
     -5.12948e-5f,  -1.80811e-5f, -5.94955e-6f, -1.82874e-6f,  -5.25394e-7f,  -1.41156e-7f,
     -3.54794e-8f,  -8.34605e-9f, -1.83803e-9f, -3.79062e-10f, -7.32258e-11f, -1.32529e-11f,
     -2.24768e-12f, -3.57284e-13f},
    {-4.613569e-8f, 4.833325e-2f, 8.801591e-2f,  1.129261e-1f,  1.209851e-1f,  1.141556e-1f,
     9.713829e-2f,  7.549283e-2f, 5.399115e-2f,  3.570724e-2f,  2.191044e-2f,  1.250366e-2f,
     6.647758e-3f,  3.297178e-3f, 1.527171e-3f,  6.610997e-4f,  2.676498e-4f,  1.013963e-4f,
     3.596058e-5f,  1.194382e-5f, 3.716292e-6f,  1.083536e-6f,  2.961045e-7f,  7.585814e-8f,
     1.82218e-8f,   4.104677e-9f, 8.672107e-10f, 1.718622e-10f, 3.195161e-11f, 5.573187e-12f,
     9.121166e-13f, 1.40077e-13f},
    {-3.989423e-1f,   -3.8666812e-1f,  -3.5206532e-1f, -3.0113742e-1f, -2.4197072e-1f,
     -1.8264909e-1f,  -1.295176e-1f,   -8.627732e-2f,  -5.3990968e-2f, -3.1739652e-2f,
     -1.7528301e-2f,  -9.093563e-3f,   -4.431848e-3f,  -2.0290476e-3f, -8.726823e-4f,
     -3.5259538e-4f,  -1.3383004e-4f,  -4.7718528e-5f, -1.5983685e-5f, -5.029481e-6f,
     -1.4867085e-6f,  -4.1284284e-7f,  -1.0769608e-7f, -2.6391932e-8f, -6.075731e-9f,
     -1.3139592e-9f,  -2.6694452e-10f, -5.094668e-11f, -9.134114e-12f, -1.5384108e-12f,
     -2.4340726e-13f, -3.617844e-14f},
    {5.e-1f,         4.0129367e-1f,  3.0853754e-1f, 2.2662735e-1f, 1.5865526e-1f,  1.0564978e-1f,
     6.68072e-2f,    4.0059157e-2f,  2.2750132e-2f, 1.2224472e-2f, 6.2096654e-3f,  2.9797633e-3f,
     1.349898e-3f,   5.7702506e-4f,  2.326291e-4f,  8.84173e-5f,   3.167125e-5f,   1.068853e-5f,
     3.3976753e-6f,  1.0170842e-6f,  2.8665195e-7f, 7.6049744e-8f, 1.898961e-8f,   4.462187e-9f,
     9.865919e-10f,  2.0522746e-10f, 4.016028e-11f, 7.392321e-12f, 1.2798259e-12f, 2.0838844e-13f,
     3.1909398e-14f, 4.59471e-15f}};

[[gnu::noinline]] Vec gelu_of_any(Vec x) { return x * Normal(x).distribution; }

// One instruction looks up 32 floats, which makes this three times as fast as the exponential.
PLAIT_INLINE Vec gelu(Vec x) {
  constexpr float reach = 7.8f, to_quarters = float_rounder / 4;
  const Vec size = smaller(absolute(x), splat(reach)), shifted = size + to_quarters;
  const Vec within = size - (shifted - to_quarters);
  const auto coefficient = [&](size_t row) {
    const float* pieces = tail_pieces[row];
    return Vec(_mm512_permutex2var_ps(FullVector{0}.load(pieces), __m512i(shifted),
                                      FullVector{lanes}.load(pieces)));
  };
  Vec tail = coefficient(0);
#pragma GCC unroll 5
  for (size_t row = 1; row < 6; ++row) tail = tail * within + coefficient(row);
  const Vec result = larger(Vec{}, x) - size * tail;
  const Ints is_beyond = x < -reach;
  if (lane_bits(is_beyond)) [[unlikely]]
    return is_beyond ? gelu_of_any(x) : result;
  return result;
}
#else
PLAIT_INLINE Vec gelu(Vec x) { return x * Normal(x).distribution; }
#endif

}  // namespace
}  // namespace plait

// The parts of a Map kernel, which the interpreter and the generated kernels share.
#pragma once

#include "backend/cuda/kernels/block.h"

namespace plait::cuda {

// MurmurHash3's finaliser, as on the CPU, so that a seed gives the same draws on every device.
inline u32 scramble(u32 x) {
  x = (x ^ (x >> 16)) * 0x85ebca6b;
  x = (x ^ (x >> 13)) * 0xc2b2ae35;
  return x ^ (x >> 16);
}

inline float float_remainder(float a, float b) {
  const float rest = fmodf(a, b);
  return rest == 0 ? copysignf(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

inline float float_floor_divide(float a, float b) {
  if (b == 0) return a / b;
  const float rest = fmodf(a, b);
  return float(round((double(a) - rest) / b) - (rest != 0 && (rest < 0) != (b < 0)));
}

inline float normal_distribution(float x) { return 0.5f * erfcf(-0.707106781f * x); }
inline float normal_density(float x) { return 0.398942280f * expf(-0.5f * x * x); }

// One element of all the arguments of a Map's block.
struct Element {
  u64 offset(const MapArgument& argument) const {
    return u64(row) * argument.row_stride + (argument.repeated ? 0 : column);
  }

  template <class T>
  __forceinline__ T load(u32 number, Stored stored) const {
    const MapArgument& argument = arguments[number];
    T value;
    with_type(stored, [&](auto sample) {
      value = T(static_cast<const decltype(sample)*>(argument.data)[offset(argument)]);
    });
    return value;
  }

  float random(u32 number) const {
    const u64 key = *static_cast<const u64*>(arguments[number].data);
    return float(scramble(scramble(position + u32(key)) ^ u32(key >> 32)) >> 8) * 0x1p-24f;
  }

  template <class T>
  __forceinline__ void store(u32 number, Stored stored, T value) const {
    const MapArgument& argument = arguments[number];
    if (!argument.data) return;
    if (stored == Stored::float32) {
      float& to = static_cast<float*>(argument.data)[offset(argument)];
      to = argument.add ? to + float(value) : float(value);
    } else if (stored == Stored::boolean) {
      static_cast<bool*>(argument.data)[offset(argument)] = value != 0;
    } else {
      static_cast<i64*>(argument.data)[offset(argument)] = whole(value);
    }
  }

  i64 whole(i64 value) const { return value; }
  i64 whole(float value) const {
    if (value >= -0x1p63f && value < 0x1p63f) return i64(value);
    complain(complaint, {Complaint::too_large});
    return 0;
  }

  __forceinline__ float compute(Opcode opcode, float a, float b = 0, float c = 0) const {
    // clang-format off
    switch (opcode) {
      case Opcode::negate: return -a;
      case Opcode::absolute: return fabsf(a);
      case Opcode::square_root: return sqrtf(a);
      case Opcode::exp: return expf(a);
      case Opcode::expm1: return expm1f(a);
      case Opcode::log: return logf(a);
      case Opcode::log1p: return log1pf(a);
      case Opcode::tanh: return tanhf(a);
      case Opcode::sigmoid: return 1 / (1 + expf(-a));
      case Opcode::erf: return erff(a);
      case Opcode::gelu: return a * normal_distribution(a);
      case Opcode::log_gamma: return lgammaf(a);
      case Opcode::sin: return sinf(a);
      case Opcode::cos: return cosf(a);
      case Opcode::floor: return floorf(a);
      case Opcode::add: return a + b;
      case Opcode::subtract: return a - b;
      case Opcode::multiply: return a * b;
      case Opcode::divide: return a / b;
      case Opcode::power: return b == 2 ? a * a : b == 1 ? a : powf(a, b);
      case Opcode::floor_divide: return float_floor_divide(a, b);
      case Opcode::remainder: return float_remainder(a, b);
      case Opcode::maximum: return a != a || a > b ? a : b;
      case Opcode::minimum: return a != a || a < b ? a : b;
      case Opcode::less: return a < b;
      case Opcode::less_equal: return a <= b;
      case Opcode::equal: return a == b;
      case Opcode::tanh_gradient: return (1 - a * a) * b;
      case Opcode::sigmoid_gradient: return a * (1 - a) * b;
      case Opcode::gelu_gradient: return (normal_distribution(a) + a * normal_density(a)) * b;
      case Opcode::select: return a != 0 ? b : c;
      case Opcode::input: case Opcode::constant: case Opcode::random: break;
    }
    // clang-format on
    return 0;
  }

  // Sums and products wrap around, as NumPy's do.
  i64 compute(Opcode opcode, i64 a, i64 b, i64 c) const {
    // clang-format off
    switch (opcode) {
      case Opcode::add: return i64(u64(a) + u64(b));
      case Opcode::subtract: return i64(u64(a) - u64(b));
      case Opcode::multiply: return i64(u64(a) * u64(b));
      case Opcode::power: return integer_power(a, b);
      case Opcode::floor: return a;
      case Opcode::floor_divide: return divide_rounding_down(a, b);
      case Opcode::remainder: return i64(u64(a) - u64(divide_rounding_down(a, b)) * u64(b));
      case Opcode::maximum: return a > b ? a : b;
      case Opcode::minimum: return a < b ? a : b;
      case Opcode::less: return a < b;
      case Opcode::less_equal: return a <= b;
      case Opcode::equal: return a == b;
      case Opcode::select: return a ? b : c;
      default: return 0;
    }
    // clang-format on
  }

  i64 integer_power(i64 base, i64 exponent) const {
    bool fits = exponent >= 0;
    const auto times = [&](i64 a, i64 b) {
      const i64 product = i64(u64(a) * u64(b));
      fits = fits && (a == 0 || a == -1 || product / a == b);
      return product;
    };
    i64 result = 1;
    for (; exponent > 0; exponent /= 2) {
      if (exponent % 2) result = times(result, base);
      if (exponent > 1) base = times(base, base);
    }
    if (!fits) complain(complaint, {Complaint::bad_power});
    return result;
  }

  i64 divide_rounding_down(i64 a, i64 b) const {
    if (b == 0) complain(complaint, {Complaint::zero_divisor});
    if (b == 0 || b == -1) return i64(0 - u64(a));
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }

  const MapArgument* arguments;
  Complaint* complaint;
  u32 row, column, position;
};

template <class Body>
__forceinline__ void map_elements(const MapWork& given, Body body) {
  const Share share = share_of(given.work);
  const MapItem item = given.work.items[share.item];
  const MapArgument* arguments = given.arguments + u64(share.item) * (given.inputs + given.outputs);
  each_element(share.block, item.rows * item.width, [&](u32 at) {
    const u32 row = at / item.width, column = at % item.width;
    body(Element{arguments, given.work.complaint, row, column,
                 item.position + row * item.position_stride + column});
  });
}

}  // namespace plait::cuda

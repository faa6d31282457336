// Functions of two numbers. Each entry of the table becomes a primitive of that name.
#pragma once

#include "kernels/simd.h"

namespace plait {
namespace {

template <class Span>
PLAIT_INLINE Vec load(Run run, Span span) {
  return run.repeated ? splat(*run.data) : span.load(run.data);
}

template <class Value>
void binary_forward(Run a, Run b, float* y, size_t count) {
  sweep(count, [=](auto span) { span.store(y, Value{}(load(a, span), load(b, span))); });
}

template <class Gradient, int side>
void binary_backward(Run a, Run b, const float* dy, Sink sink, size_t count) {
  const auto gradient = [=](auto span) {
    return Gradient{}(load(a, span), load(b, span), span.load(dy));
  };
  if ((side == 0 ? a : b).repeated) {
    *sink.data = float(accumulate(count, gradient)) + (sink.fresh ? 0 : *sink.data);
  } else {
    sweep(count, [=](auto span) { pour_into(sink, span, gradient(span)); });
  }
}

// From value(a, b) and each side's gradient(a, b, dy).
template <class Value, class Left, class Right>
constexpr BinaryKernel binary(const char* name, Value, Left, Right) {
  return {name, binary_forward<Value>, {binary_backward<Left, 0>, binary_backward<Right, 1>}};
}

PLAIT_INLINE Vec power(Vec a, Vec b) {
  for (size_t lane = 0; lane < lanes; ++lane) {
    a[lane] = b[lane] == 2 ? a[lane] * a[lane] : __builtin_powf(a[lane], b[lane]);
  }
  return a;
}

constexpr BinaryKernel binary_kernels[] = {
    binary(
        "add", [](Vec a, Vec b) { return a + b; }, [](Vec, Vec, Vec dy) { return dy; },
        [](Vec, Vec, Vec dy) { return dy; }),
    binary(
        "subtract", [](Vec a, Vec b) { return a - b; }, [](Vec, Vec, Vec dy) { return dy; },
        [](Vec, Vec, Vec dy) { return -dy; }),
    binary(
        "multiply", [](Vec a, Vec b) { return a * b; }, [](Vec, Vec b, Vec dy) { return dy * b; },
        [](Vec a, Vec, Vec dy) { return dy * a; }),
    binary(
        "divide", [](Vec a, Vec b) { return a / b; },
        [](Vec, Vec b, Vec dy) { return dy == 0 ? dy : dy / b; },
        [](Vec a, Vec b, Vec dy) { return dy == 0 ? dy : -dy * (a / b) / b; }),
    binary(
        "power", [](Vec a, Vec b) { return power(a, b); },
        [](Vec a, Vec b, Vec dy) {
          return ((b == 0) | (dy == 0)) ? Vec{} : dy * b * power(a, b - 1);
        },
        [](Vec a, Vec b, Vec dy) {
          const Vec log = by_lane(a, [](float v) { return __builtin_logf(v); });
          return ((a == 0) | (dy == 0)) ? Vec{} : dy * power(a, b) * log;
        }),
    binary(
        "maximum", [](Vec a, Vec b) { return ((a >= b) | (a != a)) ? a : b; },
        [](Vec a, Vec b, Vec dy) { return a >= b ? dy : Vec{}; },
        [](Vec a, Vec b, Vec dy) { return a >= b ? Vec{} : dy; }),
    binary(
        "minimum", [](Vec a, Vec b) { return ((a <= b) | (a != a)) ? a : b; },
        [](Vec a, Vec b, Vec dy) { return a <= b ? dy : Vec{}; },
        [](Vec a, Vec b, Vec dy) { return a <= b ? Vec{} : dy; }),
    {},
};

}  // namespace
}  // namespace plait

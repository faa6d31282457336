// Functions of one number. Each entry of the table becomes a primitive of that name.
#pragma once

#include "kernels/exponential.h"

namespace plait {
namespace {

template <class Value>
void unary_forward(const float* x, float* y, size_t count) {
  sweep(count, [=](auto span) { span.store(y, Value{}(span.load(x))); });
}

template <class Gradient>
void unary_backward(const float* x, const float* y, const float* dy, Sink dx, size_t count) {
  sweep(count, [=](auto span) {
    pour_into(dx, span, Gradient{}(span.load(x), span.load(y), span.load(dy)));
  });
}

// From value(x) and gradient(x, y, dy).
template <class Value, class Gradient>
constexpr UnaryKernel unary(const char* name, Value, Gradient) {
  return {name, unary_forward<Value>, unary_backward<Gradient>};
}

template <class Value>
constexpr UnaryKernel stepwise(const char* name, Value) {
  return {name, unary_forward<Value>, nullptr};
}

#define PLAIT_LIBM(function, x) by_lane(x, [](float v) { return __builtin_##function(v); })

constexpr UnaryKernel unary_kernels[] = {
    unary(
        "negative", [](Vec x) { return -x; }, [](Vec, Vec, Vec dy) { return -dy; }),
    unary(
        "abs", [](Vec x) { return Vec(Bits(x) & 0x7fffffff); },
        [](Vec x, Vec, Vec dy) { return x > 0 ? dy : (x < 0 ? -dy : Vec{}); }),
    unary(
        "square", [](Vec x) { return x * x; }, [](Vec x, Vec, Vec dy) { return 2 * x * dy; }),
    unary(
        "sqrt", [](Vec x) { return square_root(x); },
        // A branch that nothing flows into must not turn sqrt's infinite slope at 0 into NaN.
        [](Vec, Vec y, Vec dy) { return dy == 0 ? dy : dy / (2 * y); }),
    unary(
        "exp", [](Vec x) { return exp(x); }, [](Vec, Vec y, Vec dy) { return y * dy; }),
    unary(
        "log", [](Vec x) { return PLAIT_LIBM(logf, x); },
        [](Vec x, Vec, Vec dy) { return dy == 0 ? dy : dy / x; }),
    unary(
        "tanh", [](Vec x) { return tanh(x); }, [](Vec, Vec y, Vec dy) { return (1 - y * y) * dy; }),
    unary(
        "sigmoid", [](Vec x) { return sigmoid(x); },
        [](Vec, Vec y, Vec dy) { return y * (1 - y) * dy; }),
    unary(
        "relu", [](Vec x) { return larger(Vec{}, x); },
        [](Vec, Vec y, Vec dy) { return y > 0 ? dy : Vec{}; }),
    unary(
        "softplus",
        [](Vec x) { return larger(Vec{}, x) + PLAIT_LIBM(log1pf, exp_bounded(smaller(x, -x))); },
        [](Vec x, Vec, Vec dy) { return sigmoid(x) * dy; }),
    unary(
        "erf", [](Vec x) { return PLAIT_LIBM(erff, x); },
        [](Vec x, Vec, Vec dy) { return 1.12837917f * exp_bounded(-x * x) * dy; }),
    unary(
        "sin", [](Vec x) { return PLAIT_LIBM(sinf, x); },
        [](Vec x, Vec, Vec dy) { return PLAIT_LIBM(cosf, x) * dy; }),
    unary(
        "cos", [](Vec x) { return PLAIT_LIBM(cosf, x); },
        [](Vec x, Vec, Vec dy) { return -PLAIT_LIBM(sinf, x) * dy; }),
    stepwise("floor", [](Vec x) { return PLAIT_LIBM(floorf, x); }),
    {},
};

#undef PLAIT_LIBM

}  // namespace
}  // namespace plait

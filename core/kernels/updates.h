// The optimizers' rules, each in one pass over weights, gradient and state.
#pragma once

#include "kernels/simd.h"

namespace plait {
namespace {

template <size_t states, class Rule>
void apply_rule(const Coefficients& coefficients, const UpdateRun& given) {
  // Copies, so that the compiler need not reload them after every store.
  const Coefficients c = coefficients;
  const UpdateRun run = given;
  sweep(run.count, [&](auto span) {
    const Vec weight = span.load(run.weights);
    const Vec gradient = (run.gradient ? span.load(run.gradient) * c.scale : Vec{}) + c.l2 * weight;
    Vec state[3];
    for (size_t i = 0; i != states; ++i) state[i] = span.load(run.state[i]);
    span.store(run.updated, c.keep * weight - Rule{}(c, gradient, state));
    for (size_t i = 0; i != states; ++i) span.store(run.state[i], state[i]);
  });
}

// From step(coefficients, gradient, state), which changes the state and gives what to subtract.
template <size_t states, class Rule>
constexpr UpdateKernel rule(const char* name, Rule) {
  return {name, states, apply_rule<states, Rule>};
}

PLAIT_INLINE Vec blend(Vec& mean, float beta, Vec x) { return mean = beta * mean + (1 - beta) * x; }

PLAIT_INLINE Vec root(const Coefficients& c, Vec x) {
  return square_root(x + c.eps_inside) + c.eps_outside;
}

using C = const Coefficients&;

constexpr UpdateKernel update_kernels[] = {
    rule<0>("sgd", [](C c, Vec g, Vec*) { return c.rate * g; }),
    rule<1>("momentum",
            [](C c, Vec g, Vec* s) { return c.rate * (s[0] = c.beta1 * s[0] + c.gain * g); }),
    rule<1>("adagrad", [](C c, Vec g, Vec* s) { return c.rate * g / root(c, s[0] += g * g); }),
    rule<1>("rmsprop",
            [](C c, Vec g, Vec* s) { return c.rate * g / root(c, blend(s[0], c.beta2, g * g)); }),
    rule<2>("adam",
            [](C c, Vec g, Vec* s) {
              return c.rate * blend(s[0], c.beta1, g) / root(c, blend(s[1], c.beta2, g * g));
            }),
    rule<3>("amsgrad",
            [](C c, Vec g, Vec* s) {
              s[2] = larger(s[2], blend(s[1], c.beta2, g * g));
              return c.rate * blend(s[0], c.beta1, g) / root(c, s[2]);
            }),
    rule<2>("adadelta",
            [](C c, Vec g, Vec* s) {
              const Vec step = g * root(c, s[1]) / root(c, blend(s[0], c.beta2, g * g));
              blend(s[1], c.beta2, step * step);
              return c.rate * step;
            }),
    {},
};

}  // namespace
}  // namespace plait

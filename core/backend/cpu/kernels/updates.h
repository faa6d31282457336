// The optimizers' rules, each in one pass over weights, gradient and state.
#pragma once

#include "backend/cpu/kernels/simd.h"

namespace plait {
namespace {

// An exponential moving average.
struct Average {
  explicit Average(double beta) : old_share(float(beta)), new_share(float(1 - beta)) {}
  PLAIT_INLINE Vec operator()(Vec& mean, Vec x) const {
    return mean = old_share * mean + new_share * x;
  }

  float old_share, new_share;
};

struct Settings : Coefficients {
  PLAIT_INLINE Vec root(Vec x) const { return square_root(x + eps_inside) + eps_outside; }

  Average first{beta1}, second{beta2};
};

// `step(settings, gradient, state)` changes the state, and gives what to subtract from the weight.
template <size_t rule, auto step>
void apply_rule(const Coefficients& coefficients, const Update::Run& given) {
  constexpr size_t states = update_rules[rule].states;
  // Copies, so that the compiler need not reload them after every store.
  const Settings c{coefficients};
  const Update::Run run = given;
  for_each_vector(run.count, [&](auto vector) {
    constexpr size_t ahead = 256;
    // What follows one row of a table is seldom the next to be updated.
    const size_t soon = vector.at + (run.count > ahead ? ahead : 0);
    __builtin_prefetch(run.weights + soon);
    __builtin_prefetch(run.gradient ? run.gradient + vector.at + ahead : run.weights + soon);
    for (size_t i = 0; i != states; ++i) __builtin_prefetch(run.state[i] + soon);
    const Vec weight = vector.load(run.weights);
    const Vec gradient =
        (run.gradient ? vector.load(run.gradient) * c.scale : Vec{}) + c.l2 * weight;
    Vec state[3];
    for (size_t i = 0; i != states; ++i) state[i] = vector.load(run.state[i]);
    vector.store(run.updated, c.keep * weight - step(c, gradient, state));
    for (size_t i = 0; i != states; ++i) vector.store(run.state[i], state[i]);
  });
}

inline Vec sgd(const Settings& c, Vec g, Vec*) { return c.rate * g; }

inline Vec momentum(const Settings& c, Vec g, Vec* s) {
  return c.rate * (s[0] = c.first.old_share * s[0] + c.gain * g);
}

inline Vec adagrad(const Settings& c, Vec g, Vec* s) { return c.rate * g / c.root(s[0] += g * g); }

inline Vec rmsprop(const Settings& c, Vec g, Vec* s) {
  return c.rate * g / c.root(c.second(s[0], g * g));
}

inline Vec adam(const Settings& c, Vec g, Vec* s) {
  return c.rate * c.first(s[0], g) / c.root(c.second(s[1], g * g));
}

inline Vec amsgrad(const Settings& c, Vec g, Vec* s) {
  s[2] = larger(s[2], c.second(s[1], g * g));
  return c.rate * c.first(s[0], g) / c.root(s[2]);
}

inline Vec adadelta(const Settings& c, Vec g, Vec* s) {
  const Vec step = g * c.root(s[1]) / c.root(c.second(s[0], g * g));
  c.second(s[1], step * step);
  return c.rate * step;
}

// In the order of `update_rules`.
constexpr void (*update_kernels[])(const Coefficients&, const Update::Run&) = {
    apply_rule<0, sgd>,  apply_rule<1, momentum>, apply_rule<2, adagrad>,  apply_rule<3, rmsprop>,
    apply_rule<4, adam>, apply_rule<5, amsgrad>,  apply_rule<6, adadelta>,
};

}  // namespace
}  // namespace plait

// The optimizers' rules, for every back end. GPU kernels are compiled from this file too, so it
// includes no other.
#pragma once

namespace plait {

enum class Rule : unsigned { sgd, momentum, adagrad, rmsprop, adam, amsgrad, adadelta };

struct UpdateRule {
  const char* name;
  unsigned states;  // How many arrays it keeps for each parameter.
};

// In the order of `Rule`.
constexpr UpdateRule update_rules[] = {{"sgd", 0},  {"momentum", 1}, {"adagrad", 1}, {"rmsprop", 1},
                                       {"adam", 2}, {"amsgrad", 3},  {"adadelta", 2}};
constexpr unsigned most_states = 3;

// A command's Coefficients, as the rules read them.
struct RuleSettings {
  struct Average {
    float old_share, new_share;
  };

  float scale, l2, keep, rate, gain, eps_inside, eps_outside;
  Average first, second;
};

// Changes the state `s`, and gives the new weight. `Math` has the back end's functions, and its
// `Number`, which is a float or a vector of them. Each `multiply_add` is spelt out, since a
// compiler would fuse different ones in different callers, which must give the same bits.
template <class Math, class Number = typename Math::Number>
Number updated_weight(Rule rule, const RuleSettings& c, Number weight, Number gradient, Number* s) {
  const auto root = [&](Number x) { return Math::square_root(x + c.eps_inside) + c.eps_outside; };
  const auto average = [](RuleSettings::Average shares, Number& mean, Number x) {
    return mean = Math::multiply_add(shares.old_share, mean, shares.new_share * x);
  };
  const Number g = Math::multiply_add(c.l2, weight, gradient * c.scale);
  const auto less = [&](Number step) { return Math::multiply_add(c.keep, weight, -step); };
  switch (rule) {
    case Rule::sgd:
      break;
    case Rule::momentum:
      return less(c.rate * average({c.first.old_share, c.gain}, s[0], g));
    case Rule::adagrad:
      return less(c.rate * g / root(s[0] = Math::multiply_add(g, g, s[0])));
    case Rule::rmsprop:
      return less(c.rate * g / root(average(c.second, s[0], g * g)));
    case Rule::adam:
      return less(c.rate * average(c.first, s[0], g) / root(average(c.second, s[1], g * g)));
    case Rule::amsgrad:
      s[2] = Math::larger(s[2], average(c.second, s[1], g * g));
      return less(c.rate * average(c.first, s[0], g) / root(s[2]));
    case Rule::adadelta: {
      const Number step = g * root(s[1]) / root(average(c.second, s[0], g * g));
      average(c.second, s[1], step * step);
      return less(c.rate * step);
    }
  }
  return less(c.rate * g);
}

}  // namespace plait

// Every elementwise function, with its derivative. This is the one place where they are written.
#include "ops/functions.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace plait {
namespace {

using S = Scalar;
using Scalars = Function::Scalars;
using enum Function::Typing;

// For a function whose values at integers are integers, which float32 would round.
constexpr Function keeping_integers(Function function) {
  function.typing = arithmetic;
  return function;
}

// Makes a function of one number from value(x) and gradient(x, y, dy). Omit the gradient if it is
// always zero.
template <class Value, class... Gradient>
constexpr Function unary(const char* name, Value, Gradient...) {
  Function function{name, 1, real, [](Scalars x) { return Value{}(x[0]); }, nullptr};
  if constexpr (sizeof...(Gradient) > 0) {
    function.gradients = [](Scalars x, S y, S dy) { return Scalars{Gradient{}(x[0], y, dy)...}; };
  }
  return function;
}

// From value(a, b) and, for each operand that has one, gradient(a, b, y, dy).
template <class Value, class... Gradient>
constexpr Function binary(const char* name, Function::Typing typing, Value, Gradient...) {
  Function function{name, 2, typing, [](Scalars x) { return Value{}(x[0], x[1]); }, nullptr};
  if constexpr (sizeof...(Gradient) > 0) {
    function.gradients = [](Scalars x, S y, S dy) {
      return Scalars{Gradient{}(x[0], x[1], y, dy)...};
    };
  }
  return function;
}

// Where nothing flows, as in the unused branch of a `where`, an infinite slope must not make NaN.
S unless_unused(S dy, S gradient) { return select(dy, gradient, dy); }

S soft_plus(S x) { return maximum(x, 0) + log1p(exp(-abs(x))); }

// a - b, except that equal infinities are no distance apart.
S gap(S a, S b) { return select(equal(a, b), 0, a - b); }

// The tanh form of GELU is x * sigmoid(x * (linear + cubic * x * x)), which keeps its tail's
// digits.
constexpr double gelu_linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double gelu_cubic = 0.044715 * gelu_linear;
S gelu_logit(S x) { return x * (gelu_linear + gelu_cubic * (x * x)); }

// Far out the sigmoid is flat, and the limit keeps an infinite square from making that NaN.
S gelu_tanh_slope(S x) {
  const S gate = sigmoid(gelu_logit(x)), rest = sigmoid(-gelu_logit(x));
  return gate + gate * rest * x * (gelu_linear + 3 * gelu_cubic * minimum(x * x, 1e4));
}

S with_sign_of(S x, S size) { return select(x < 0, -size, size); }

// Each factor is half as large, in its exponent, so that neither overflows before the result does.
S hyperbolic_cosine(S x) {
  const S root = exp(0.5 * abs(x));
  return 0.5 * root * root + 0.5 / root / root;
}

// The angle is measured from the nearest multiple of pi/4, where the Taylor series is short.
S arc_tangent(S x) {
  const S a = abs(x), steep = a > std::numbers::sqrt2 + 1, flat = a < std::numbers::sqrt2 - 1;
  const S t = select(flat, a, select(steep, -1 / a, (a - 1) / (a + 1))), square = t * t;
  S series = square * (1.0 / 17) - 1.0 / 15;
  for (double divisor : {13, -11, 9, -7, 5, -3}) series = series * square + 1 / divisor;
  const S base = select(flat, 0, select(steep, std::numbers::pi / 2, std::numbers::pi / 4));
  return with_sign_of(x, base + (t + t * square * series));
}

// sqrt(1 - x * x), without its cancellation near 1.
S cosine_from_sine(S x) { return sqrt((1 - x) * (1 + x)); }

// From here on, 1 is nothing beside x * x, which would later overflow.
constexpr double far_from_one = 1e4;

S hypotenuse_with_one(S x) { return select(abs(x) > far_from_one, abs(x), sqrt(x * x + 1)); }

S area_sine(S x) {
  const S a = abs(x), near = log1p(a + a * a / (1 + sqrt(a * a + 1)));
  return with_sign_of(x, select(a > far_from_one, log(a) + std::numbers::ln2, near));
}

S area_cosine(S x) {
  const S near = log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1));
  return select(x > far_from_one, log(x) + std::numbers::ln2, near);
}

S area_tangent(S x) { return with_sign_of(x, 0.5 * log1p(2 * abs(x) / (1 - abs(x)))); }

// It reflects to the right of 1/2, steps up by 4, and there uses the asymptotic series.
S digamma(S x) {
  const S right = select(x < 0.5, 1 - x, x), far = right + 4, inverse_square = 1 / (far * far);
  S series = inverse_square * (1.0 / 240) - 1.0 / 252;
  for (double term : {1.0 / 120, -1.0 / 12}) series = series * inverse_square + term;
  S value = log(far) - 0.5 / far + series * inverse_square;
  for (double step : {3, 2, 1, 0}) value = value - 1 / (right + step);
  const S angle = std::numbers::pi * (x - floor(x + 0.5));
  return select(x < 0.5, value - std::numbers::pi * cos(angle) / sin(angle), value);
}

// Halves go away from zero. Adding a half first would itself round.
S rounded(S x) {
  const S below = floor(abs(x));
  return with_sign_of(x, below + (abs(x) - below >= 0.5));
}

// Probabilities of 0 and 1 give finite losses.
constexpr double least_probability = std::numeric_limits<float>::min();
S log_of_yes(S p) { return log(maximum(p, least_probability)); }
S log_of_no(S p) { return select(p < 1, log1p(-p), std::log(least_probability)); }

// The score counts with the weight of the answer that it speaks against.
S binary_cross_entropy(S score, S target) {
  const S weight = select(score > 0, 1 - target, -target);
  return log1p(exp(-abs(score))) + select(weight, weight * score, 0);
}

// A class that is masked, and has no probability either, adds nothing.
S unless_masked(S log_p, S target) {
  return select(target, log_p, select(equal(log_p, -INFINITY), 0, log_p));
}

S clamped(S x, S bound) { return minimum(maximum(x, -bound), bound); }

// Backward draws the same numbers again, so no mask is stored.
S dropped_out(S x, S rate, S key) { return select(random_uniform(key) >= rate, x / (1 - rate), 0); }

// clang-format off
constexpr Function functions[] = {
    unary("negative", [](S x) { return -x; }, [](S, S, S dy) { return -dy; }),
    unary("abs", [](S x) { return abs(x); },
          [](S x, S, S dy) { return select(x > 0, dy, select(x < 0, -dy, 0)); }),
    keeping_integers(
        unary("square", [](S x) { return x * x; }, [](S x, S, S dy) { return (x + x) * dy; })),
    unary("sqrt", [](S x) { return sqrt(x); },
          [](S, S y, S dy) { return unless_unused(dy, dy / (y + y)); }),
    unary("exp", [](S x) { return exp(x); }, [](S, S y, S dy) { return y * dy; }),
    unary("expm1", [](S x) { return expm1(x); }, [](S x, S, S dy) { return exp(x) * dy; }),
    unary("log", [](S x) { return log(x); },
          [](S x, S, S dy) { return unless_unused(dy, dy / x); }),
    unary("log1p", [](S x) { return log1p(x); },
          [](S x, S, S dy) { return unless_unused(dy, dy / (x + 1)); }),
    unary("sin", [](S x) { return sin(x); }, [](S x, S, S dy) { return cos(x) * dy; }),
    unary("cos", [](S x) { return cos(x); }, [](S x, S, S dy) { return -sin(x) * dy; }),
    unary("tan", [](S x) { return sin(x) / cos(x); }, [](S, S y, S dy) { return (1 + y * y) * dy; }),
    unary("asin", [](S x) { return arc_tangent(x / cosine_from_sine(x)); },
          [](S x, S, S dy) { return unless_unused(dy, dy / cosine_from_sine(x)); }),
    unary("acos", [](S x) { return 2 * arc_tangent(sqrt((1 - x) / (1 + x))); },
          [](S x, S, S dy) { return unless_unused(dy, -dy / cosine_from_sine(x)); }),
    unary("atan", [](S x) { return arc_tangent(x); }, [](S x, S, S dy) { return dy / (x * x + 1); }),
    unary("sinh", [](S x) { return tanh(x) * hyperbolic_cosine(x); },
          [](S x, S, S dy) { return hyperbolic_cosine(x) * dy; }),
    unary("cosh", [](S x) { return hyperbolic_cosine(x); },
          [](S x, S y, S dy) { return tanh(x) * y * dy; }),
    unary("asinh", [](S x) { return area_sine(x); },
          [](S x, S, S dy) { return dy / hypotenuse_with_one(x); }),
    unary("acosh", [](S x) { return area_cosine(x); },
          [](S x, S, S dy) {
            return unless_unused(dy, dy / (sqrt(abs(x - 1)) * sqrt(abs(x + 1))));
          }),
    unary("atanh", [](S x) { return area_tangent(x); },
          [](S x, S, S dy) { return unless_unused(dy, dy / ((1 - x) * (1 + x))); }),
    unary("round", [](S x) { return rounded(x); }),
    unary("erf", [](S x) { return apply(Opcode::erf, {x}); },
          [](S x, S, S dy) { return 2 * std::numbers::inv_sqrtpi * exp(-(x * x)) * dy; }),
    unary("lgamma", [](S x) { return apply(Opcode::log_gamma, {x}); },
          [](S x, S, S dy) { return unless_unused(dy, digamma(x) * dy); }),
    keeping_integers(unary("floor", [](S x) { return floor(x); })),

    unary("tanh", [](S x) { return tanh(x); },
          [](S, S y, S dy) { return apply(Opcode::tanh_gradient, {y, dy}); }),
    unary("sigmoid", [](S x) { return sigmoid(x); },
          [](S, S y, S dy) { return apply(Opcode::sigmoid_gradient, {y, dy}); }),
    keeping_integers(unary("relu", [](S x) { return maximum(x, 0); },
                           [](S, S y, S dy) { return select(y > 0, dy, 0); })),
    unary("softsign", [](S x) { return x / (1 + abs(x)); },
          [](S x, S, S dy) { return dy / (1 + abs(x)) / (1 + abs(x)); }),
    unary("softplus", [](S x) { return soft_plus(x); },
          [](S x, S, S dy) { return sigmoid(x) * dy; }),
    unary("log_sigmoid", [](S x) { return -soft_plus(-x); },
          [](S x, S, S dy) { return sigmoid(-x) * dy; }),
    unary("silu", [](S x) { return x * sigmoid(x); },
          [](S x, S y, S dy) { return (sigmoid(x) + y * (1 - sigmoid(x))) * dy; }),
    unary("gelu", [](S x) { return apply(Opcode::gelu, {x}); },
          [](S x, S, S dy) { return apply(Opcode::gelu_gradient, {x, dy}); }),
    unary("gelu_tanh", [](S x) { return x * sigmoid(gelu_logit(x)); },
          [](S x, S, S dy) { return gelu_tanh_slope(x) * dy; }),
    binary("leaky_relu", real, [](S x, S slope) { return select(x > 0, x, x * slope); },
           [](S x, S slope, S, S dy) { return select(x > 0, dy, dy * slope); },
           [](S x, S, S, S dy) { return minimum(x, 0) * dy; }),
    binary("elu", real, [](S x, S alpha) { return select(x > 0, x, alpha * expm1(x)); },
           [](S x, S alpha, S, S dy) { return select(x > 0, dy, alpha * exp(x) * dy); },
           [](S x, S, S, S dy) { return expm1(minimum(x, 0)) * dy; }),

    binary("add", arithmetic, [](S a, S b) { return a + b; },
           [](S, S, S, S dy) { return dy; }, [](S, S, S, S dy) { return dy; }),
    binary("subtract", arithmetic, [](S a, S b) { return a - b; },
           [](S, S, S, S dy) { return dy; }, [](S, S, S, S dy) { return -dy; }),
    binary("multiply", arithmetic, [](S a, S b) { return a * b; },
           [](S, S b, S, S dy) { return dy * b; }, [](S a, S, S, S dy) { return dy * a; }),
    binary("divide", real, [](S a, S b) { return a / b; },
           [](S, S b, S, S dy) { return unless_unused(dy, dy / b); },
           [](S, S b, S y, S dy) { return unless_unused(dy, -dy * y / b); }),
    binary("floor_divide", arithmetic, [](S a, S b) { return floor_divide(a, b); }),
    binary("remainder", arithmetic, [](S a, S b) { return remainder(a, b); },
           [](S, S, S, S dy) { return dy; },
           [](S a, S b, S, S dy) { return unless_unused(dy, -dy * floor_divide(a, b)); }),
    binary("power", arithmetic, [](S a, S b) { return power(a, b); },
           [](S a, S b, S, S dy) { return unless_unused(dy, select(b, dy * b * power(a, b - 1), 0)); },
           [](S a, S, S y, S dy) { return unless_unused(dy, select(a, dy * y * log(a), 0)); }),
    binary("logaddexp", real,
           [](S a, S b) { return maximum(a, b) + log1p(exp(-abs(gap(a, b)))); },
           [](S a, S b, S, S dy) { return sigmoid(gap(a, b)) * dy; },
           [](S a, S b, S, S dy) { return sigmoid(-gap(a, b)) * dy; }),
    binary("maximum", arithmetic, [](S a, S b) { return maximum(a, b); },
           [](S a, S b, S, S dy) { return select(a >= b, dy, 0); },
           [](S a, S b, S, S dy) { return select(a >= b, 0, dy); }),
    binary("minimum", arithmetic, [](S a, S b) { return minimum(a, b); },
           [](S a, S b, S, S dy) { return select(a <= b, dy, 0); },
           [](S a, S b, S, S dy) { return select(a <= b, 0, dy); }),

    binary("huber", real, [](S x, S c) { return clamped(x, c) * (x - 0.5 * clamped(x, c)); },
           [](S x, S c, S, S dy) { return clamped(x, c) * dy; },
           [](S x, S c, S, S dy) { return maximum(abs(x) - c, 0) * dy; }),
    binary("binary_log_loss", real,
           [](S p, S t) { return -(t * log_of_yes(p) + (1 - t) * log_of_no(p)); },
           [](S p, S t, S, S dy) {
             return (select(p < 1, (1 - t) / (1 - p), 0) - select(p >= least_probability, t / p, 0)) * dy;
           },
           [](S p, S, S, S dy) { return (log_of_no(p) - log_of_yes(p)) * dy; }),

    binary("binary_cross_entropy", real, [](S s, S t) { return binary_cross_entropy(s, t); },
           [](S s, S t, S, S dy) { return ((1 - t) * sigmoid(s) - t * sigmoid(-s)) * dy; },
           [](S s, S, S, S dy) { return -s * dy; }),
    binary("weighted_surprise", real, [](S log_p, S t) { return -t * unless_masked(log_p, t); },
           [](S, S t, S, S dy) { return -t * dy; },
           [](S log_p, S t, S, S dy) { return -unless_masked(log_p, t) * dy; }),

    binary("less", comparison, [](S a, S b) { return a < b; }),
    binary("less_equal", comparison, [](S a, S b) { return a <= b; }),
    binary("equal", comparison, [](S a, S b) { return equal(a, b); }),
    binary("not_equal", comparison, [](S a, S b) { return 1 - equal(a, b); }),
    binary("logical_and", logical, [](S a, S b) { return minimum(a, b); }),
    binary("logical_or", logical, [](S a, S b) { return maximum(a, b); }),
    {"where", 3, selection, [](Scalars x) { return select(x[0], x[1], x[2]); },
     [](Scalars x, S, S dy) { return Scalars{S{}, select(x[0], dy, 0), select(x[0], 0, dy)}; }},

    {"identity", 1, any, [](Scalars x) { return x[0]; },
     [](Scalars, S, S dy) { return Scalars{dy}; }},
    {"stop_gradient", 1, any, [](Scalars x) { return x[0]; }, nullptr},
    binary("scale_gradient", real, [](S x, S) { return x; },
           [](S, S factor, S, S dy) { return factor * dy; }),
    // The value of the first operand, whose gradient goes to the second.
    {"straight_through", 2, real, [](Scalars x) { return x[0]; },
     [](Scalars, S, S dy) { return Scalars{S{}, dy}; }},
    {"dropout", 3, keyed, [](Scalars x) { return dropped_out(x[0], x[1], x[2]); },
     [](Scalars x, S, S dy) { return Scalars{dropped_out(dy, x[1], x[2])}; }},
};
// clang-format on

}  // namespace

std::span<const Function> all_functions() { return functions; }

const Function& function_named(std::string_view name) {
  return *std::ranges::find(functions, name, &Function::name);
}

}  // namespace plait

// The kernels against plain double arithmetic. It needs no Python, so it also runs under qemu.
#include <cmath>
#include <cstdio>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "backend/cpu/device.h"
#include "ops/functions.h"

namespace {

using namespace plait;
using Floats = std::vector<float>;

const Kernels& k = kernels();
std::mt19937 generator(0);
size_t passed = 0, failed = 0;

Floats random_floats(size_t count, float low = -2, float high = 2) {
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution(low, high)(generator);
  return values;
}

void expect(const std::string& what, const Floats& got, const std::function<double(size_t)>& want,
            double tolerance = 2e-6) {
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::abs(got[i] - want(i)) <= tolerance * (1 + std::abs(want(i)))) continue;
    std::printf("%s, element %zu of %zu: expected %g, got %g\n", what.c_str(), i, got.size(),
                want(i), got[i]);
    ++failed;
    return;
  }
  ++passed;
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double slope(const std::function<double(double)>& f, double x) {
  return (f(x + 1e-7) - f(x - 1e-7)) / 2e-7;
}

// Evaluates one output at each element. An input of one element stands for all of them.
Floats mapped(const ExpressionBuilder& builder, Scalar output, std::vector<Floats> inputs) {
  const ScalarExpression expression = builder.finish({&output, 1});
  Floats result(inputs[0].size(), NAN);
  Map map{.expression = &expression, .domain = DType::float32, .wanted = 1};
  map.blocks.push_back({1, uint32_t(result.size())});
  const auto add_argument = [&](Floats& values) {
    map.dtypes.push_back(DType::float32);
    map.arguments.push_back(
        {reinterpret_cast<std::byte*>(values.data()), 0, values.size() != result.size(), false});
  };
  for (uint16_t input : expression.inputs) add_argument(inputs[input]);
  add_argument(result);
  host().submit(map);
  return result;
}

// Checks a function's value, and its gradient for each operand. The second operand is broadcast.
void test_function(const std::string& name, const Floats& a, float b,
                   const std::function<double(double, double)>& f) {
  const Function& function = function_named(name);
  const Floats dy = random_floats(a.size());
  ExpressionBuilder builder;
  const Function::Scalars x{builder.input(0), builder.input(1)};
  const Scalar y = function.value(x);
  expect(name, mapped(builder, y, {a, {b}}), [&](size_t i) { return f(a[i], b); });
  if (!function.gradients) return;
  const Function::Scalars gradients = function.gradients(x, y, builder.input(2));
  for (size_t operand = 0; operand < function.arity; ++operand) {
    const auto want = [&](size_t i) {
      return dy[i] * (operand == 0 ? slope([&](double v) { return f(v, b); }, a[i])
                                   : slope([&](double v) { return f(a[i], v); }, b));
    };
    expect(name + " backward", mapped(builder, gradients[operand], {a, {b}, dy}), want, 1e-5);
  }
}

void test_unary(size_t count) {
  const std::map<std::string, std::function<double(double)>> references = {
      {"negative", [](double x) { return -x; }},
      {"abs", [](double x) { return std::abs(x); }},
      {"square", [](double x) { return x * x; }},
      {"sqrt", [](double x) { return std::sqrt(x); }},
      {"exp", [](double x) { return std::exp(x); }},
      {"expm1", [](double x) { return std::expm1(x); }},
      {"log", [](double x) { return std::log(x); }},
      {"log1p", [](double x) { return std::log1p(x); }},
      {"tanh", [](double x) { return std::tanh(x); }},
      {"sigmoid", logistic},
      {"relu", [](double x) { return std::max(x, 0.0); }},
      {"gelu", [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; }},
      {"softplus", [](double x) { return std::log1p(std::exp(x)); }},
      {"erf", [](double x) { return std::erf(x); }},
      {"sin", [](double x) { return std::sin(x); }},
      {"cos", [](double x) { return std::cos(x); }},
      {"floor", [](double x) { return std::floor(x); }},
  };
  for (const auto& [name, f] : references) {
    const bool positive = name == "sqrt" || name.starts_with("log");
    test_function(name, random_floats(count, positive ? 0.1f : -6, 6), 0,
                  [&f](double a, double) { return f(a); });
  }
}

void test_binary(size_t count) {
  const std::map<std::string, std::function<double(double, double)>> references = {
      {"add", std::plus<>()},
      {"subtract", std::minus<>()},
      {"multiply", std::multiplies<>()},
      {"divide", std::divides<>()},
      {"power", [](double a, double b) { return std::pow(a, b); }},
      {"maximum", [](double a, double b) { return std::max(a, b); }},
      {"minimum", [](double a, double b) { return std::min(a, b); }},
  };
  for (const auto& [name, f] : references) {
    test_function(name, random_floats(count, 0.5, 2), random_floats(1, 0.5, 2)[0], f);
  }
}

void test_softmax(size_t count) {
  const Floats x = random_floats(count, -20, 20);
  double sum = 0, squares = 0;
  for (double value : x) sum += std::exp(value), squares += value * value;
  const auto normalized = [&](Normalize::Kind kind, size_t results) {
    Floats y(results), saved(Normalize::saved_per_row);
    k.normalize(kind, false, {1, count, x.data(), y.data(), saved.data()}, 0, 1);
    return y;
  };
  using enum Normalize::Kind;
  expect("softmax", normalized(softmax, count),
         [&](size_t i) { return std::exp(double(x[i])) / sum; });
  expect("log_softmax", normalized(log_softmax, count),
         [&](size_t i) { return x[i] - std::log(sum); });
  expect("logsumexp", normalized(logsumexp, 1), [&](size_t) { return std::log(sum); });
  expect("sum_squares", {float(k.sum_squares(x.data(), count))}, [&](size_t) { return squares; });
}

void test_lstm(size_t width) {
  const Floats gates = random_floats(4 * width), old = random_floats(width);
  const float forget_bias = 1;
  const auto gate = [&](size_t which, size_t i) { return double(gates[which * width + i]); };
  const auto cell = [&](size_t i) {
    return logistic(gate(1, i) + 1) * old[i] + logistic(gate(0, i)) * std::tanh(gate(3, i));
  };
  Floats results((2 + LstmCells::saved_per_element) * width);
  const LstmCells::Cell one{uint32_t(width),     uint32_t(width), false,
                            old.data(),          &results[0],     &results[width],
                            &results[2 * width], gates.data(),    &forget_bias};
  k.lstm_cells(&one, 1, false, 0, 1);
  const Floats state(&results[0], &results[width]), new_cell(&results[width], &results[2 * width]);
  expect("lstm", state, [&](size_t i) { return logistic(gate(2, i)) * std::tanh(cell(i)); });
  expect("lstm cell", new_cell, cell);
}

void test_adam(size_t count) {
  const Floats weights = random_floats(count), gradient = random_floats(count);
  Floats updated(count), mean(count, 1), square(count, 2);
  k.update[find_update_rule("adam")].apply(
      {.rate = 0.1f, .beta1 = 0.5, .beta2 = 0.75},
      {weights.data(), updated.data(), gradient.data(), {mean.data(), square.data()}, count});
  expect("adam", updated, [&](size_t i) {
    const double g = gradient[i];
    return weights[i] - 0.1 * (0.5 + 0.5 * g) / std::sqrt(1.5 + 0.25 * g * g);
  });
}

template <class T>
std::vector<T*> rows_of(T* data, size_t count, size_t width) {
  std::vector<T*> rows;
  for (size_t row = 0; row < count; ++row) rows.push_back(data + row * width);
  return rows;
}

void test_product(size_t rows, size_t inner, size_t columns) {
  const Floats a = random_floats(rows * inner), b = random_floats(inner * columns),
               bias = random_floats(columns);
  Floats packed(inner * (columns + k.panel_width));
  const std::vector<const float*> addend(rows, bias.data());
  const auto b_rows = rows_of(b.data(), inner, columns);
  k.pack({Matrix::transposed, inner, columns, b.data(), inner}, packed.data());
  for (auto layout : {Matrix::plain, Matrix::transposed, Matrix::packed, Matrix::scattered}) {
    const bool outer = layout == Matrix::scattered;
    const bool flipped = layout == Matrix::transposed || layout == Matrix::packed;
    const auto left = outer ? rows_of(a.data(), inner, rows) : rows_of(a.data(), rows, inner);
    const Matrix right{layout,
                       inner,
                       columns,
                       layout == Matrix::packed ? packed.data() : b.data(),
                       flipped ? inner : columns,
                       outer ? b_rows.data() : nullptr};
    Floats result(rows * columns);
    const auto out = rows_of(result.data(), rows, columns);
    k.multiply({left.data(), outer, rows, right, out.data(), addend.data()}, {0, rows, 0, columns},
               scratch());
    const auto element = [&](size_t at) {
      const size_t i = at / columns, j = at % columns;
      double sum = bias[j];
      for (size_t p = 0; p < inner; ++p) {
        sum += double(a[outer ? p * rows + i : i * inner + p]) *
               b[flipped ? j * inner + p : p * columns + j];
      }
      return sum;
    };
    expect("product in layout " + std::to_string(layout), result, element, 1e-4);
  }
}

// Each rule gives the same bits from the factors as from the gradient that they form.
void test_update_from_factors(size_t count, size_t rows, size_t columns) {
  const size_t size = rows * columns;
  const Floats left = random_floats(count * rows), right = random_floats(count * columns),
               weights = random_floats(size);
  Floats gradient(size);
  const auto left_rows = rows_of(left.data(), count, rows);
  const auto right_rows = rows_of(right.data(), count, columns);
  const auto out = rows_of(gradient.data(), rows, columns);
  const std::vector<const float*> addend(rows);
  const Matrix scattered{Matrix::scattered, count, columns, nullptr, 0, right_rows.data()};
  const Window whole{0, rows, 0, columns};
  k.multiply({left_rows.data(), true, rows, scattered, out.data(), addend.data()}, whole,
             scratch());
  const Coefficients c{0.3f, 0.1f, 0.9f, 0.2f, 0.7f, 0.6, 0.8, 1e-3f, 1e-4f};
  for (size_t rule = 0; rule < std::size(update_rules); ++rule) {
    Floats wanted(4 * size, 0.3f), found = wanted;  // The new weights, and then the state.
    const auto run = [&](float* to) {
      return Update::Run{
          weights.data(), to, gradient.data(), {to + size, to + 2 * size, to + 3 * size}, size};
    };
    k.update[rule].apply(c, run(wanted.data()));
    k.update[rule].apply_from_factors(
        c, run(found.data()), {left.data(), right.data(), count, rows, columns}, whole, scratch());
    expect(update_rules[rule].name, found, [&](size_t i) { return wanted[i]; }, 0);
  }
}

}  // namespace

int main() {
  for (size_t count : {1, 2, 3, 4, 7, 8, 15, 16, 17, 50, 129, 600}) {
    for (auto test : {test_unary, test_binary, test_softmax, test_lstm, test_adam}) test(count);
  }
  for (size_t rows : {1, 2, 3, 6, 7, 13, 38}) {
    for (size_t inner : {1, 5, 33, 260}) {
      for (size_t columns : {1, 7, 16, 70, 267}) test_product(rows, inner, columns);
    }
  }
  test_product(1030, 3, 270);
  test_product(1, 301, 267);
  for (size_t count : {1, 5, 23}) test_update_from_factors(count, 7, 2131);
  std::printf("%s: %zu passed, %zu failed\n", k.instruction_set, passed, failed);
  return failed != 0;
}

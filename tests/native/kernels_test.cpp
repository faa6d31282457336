// The kernels against plain double arithmetic. It needs no Python, so it also runs under qemu.
#include "kernels/kernels.h"

#include <cmath>
#include <cstdio>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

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

void test_unary(size_t count) {
  const std::map<std::string, std::function<double(double)>> references = {
      {"negative", [](double x) { return -x; }},
      {"abs", [](double x) { return std::abs(x); }},
      {"square", [](double x) { return x * x; }},
      {"sqrt", [](double x) { return std::sqrt(x); }},
      {"exp", [](double x) { return std::exp(x); }},
      {"log", [](double x) { return std::log(x); }},
      {"tanh", [](double x) { return std::tanh(x); }},
      {"sigmoid", logistic},
      {"relu", [](double x) { return std::max(x, 0.0); }},
      {"softplus", [](double x) { return std::log1p(std::exp(x)); }},
      {"erf", [](double x) { return std::erf(x); }},
      {"sin", [](double x) { return std::sin(x); }},
      {"cos", [](double x) { return std::cos(x); }},
      {"floor", [](double x) { return std::floor(x); }},
  };
  for (const UnaryKernel* kernel = k.unary; kernel->name; ++kernel) {
    const std::string name = kernel->name;
    const auto& f = references.at(name);
    const Floats x = random_floats(count, name == "sqrt" || name == "log" ? 0.1f : -6, 6);
    const Floats dy = random_floats(count);
    Floats y(count), dx(count, 1);
    kernel->forward(x.data(), y.data(), count);
    expect(name, y, [&](size_t i) { return f(x[i]); });
    if (!kernel->backward) continue;
    kernel->backward(x.data(), y.data(), dy.data(), {dx.data()}, count);
    expect(name + " backward", dx, [&](size_t i) { return 1 + dy[i] * slope(f, x[i]); }, 1e-5);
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
  const Floats a = random_floats(count, 0.5, 2), b = random_floats(1, 0.5, 2), dy(count, 1);
  for (const BinaryKernel* kernel = k.binary; kernel->name; ++kernel) {
    const auto& f = references.at(kernel->name);
    const Run left{a.data(), false}, right{b.data(), true};
    Floats y(count), da(count), db(1);
    kernel->forward(left, right, y.data(), count);
    kernel->backward[0](left, right, dy.data(), {da.data(), true}, count);
    kernel->backward[1](left, right, dy.data(), {db.data(), true}, count);
    double summed = 0;
    for (float x : a) summed += slope([&](double v) { return f(x, v); }, b[0]);
    expect(kernel->name, y, [&](size_t i) { return f(a[i], b[0]); });
    expect(
        kernel->name, da,
        [&](size_t i) { return slope([&](double v) { return f(v, b[0]); }, a[i]); }, 1e-5);
    expect(kernel->name, db, [&](size_t) { return summed; }, 1e-4);
  }
}

void test_softmax(size_t count) {
  const Floats x = random_floats(count, -20, 20);
  double sum = 0, squares = 0;
  for (double value : x) sum += std::exp(value), squares += value * value;
  Floats y(count), logs(count);
  k.softmax(x.data(), y.data(), count);
  k.log_softmax(x.data(), logs.data(), count);
  expect("softmax", y, [&](size_t i) { return std::exp(double(x[i])) / sum; });
  expect("log_softmax", logs, [&](size_t i) { return x[i] - std::log(sum); });
  expect("logsumexp", {k.logsumexp(x.data(), count)}, [&](size_t) { return std::log(sum); });
  expect("sum_squares", {float(k.sum_squares(x.data(), count))}, [&](size_t) { return squares; });
}

void test_cells(size_t width) {
  const Floats gates = random_floats(4 * width), more = random_floats(3 * width),
               old = random_floats(width);
  const auto gate = [&](size_t which, size_t i) { return double(gates[which * width + i]); };
  const auto cell = [&](size_t i) {
    return logistic(gate(1, i) + 1) * old[i] + logistic(gate(0, i)) * std::tanh(gate(3, i));
  };
  Floats state(width), new_cell(width), kept(5 * width);
  k.lstm(gates.data(), old.data(), 1, state.data(), new_cell.data(), kept.data(), width);
  expect("lstm", state, [&](size_t i) { return logistic(gate(2, i)) * std::tanh(cell(i)); });
  expect("lstm cell", new_cell, cell);
  k.gru(gates.data(), more.data(), old.data(), state.data(), width);
  expect("gru", state, [&](size_t i) {
    const double reset = logistic(gate(0, i) + more[i]),
                 keep = logistic(gate(1, i) + more[width + i]);
    return keep * old[i] + (1 - keep) * std::tanh(gate(2, i) + reset * more[2 * width + i]);
  });
}

void test_adam(size_t count) {
  const UpdateKernel* adam = k.updates;
  while (adam->name != std::string("adam")) ++adam;
  const Floats weights = random_floats(count), gradient = random_floats(count);
  Floats updated(count), mean(count, 1), square(count, 2);
  adam->apply(
      {.rate = 0.1f, .beta1 = 0.5f, .beta2 = 0.75f},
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
  Floats scratch(product_scratch_floats), packed(inner * (columns + k.panel_width));
  const std::vector<const float*> addend(rows, bias.data());
  const auto b_rows = rows_of(b.data(), inner, columns);
  k.pack({Matrix::transposed, inner, columns, b.data(), nullptr}, packed.data());
  for (auto layout : {Matrix::plain, Matrix::transposed, Matrix::packed, Matrix::scattered}) {
    const bool outer = layout == Matrix::scattered;
    const bool flipped = layout == Matrix::transposed || layout == Matrix::packed;
    const auto left = outer ? rows_of(a.data(), inner, rows) : rows_of(a.data(), rows, inner);
    const Matrix right{layout, inner, columns, layout == Matrix::packed ? packed.data() : b.data(),
                       outer ? b_rows.data() : nullptr};
    Floats result(rows * columns);
    const auto out = rows_of(result.data(), rows, columns);
    k.multiply({left.data(), outer, rows, right, out.data(), addend.data()}, {0, rows, 0, columns},
               scratch.data());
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

}  // namespace

int main() {
  for (size_t count : {1, 2, 3, 4, 7, 8, 15, 16, 17, 50, 129}) {
    for (auto test : {test_unary, test_binary, test_softmax, test_cells, test_adam}) test(count);
  }
  for (size_t rows : {1, 2, 3, 6, 7, 13, 38}) {
    for (size_t inner : {1, 5, 33, 260}) {
      for (size_t columns : {1, 7, 16, 70, 267}) test_product(rows, inner, columns);
    }
  }
  test_product(1030, 3, 270);
  std::printf("%s: %zu passed, %zu failed\n", k.instruction_set, passed, failed);
  return failed != 0;
}

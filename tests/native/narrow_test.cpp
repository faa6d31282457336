// The kernels of the narrow formats against plain double arithmetic. It also runs under qemu.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "backend/cpu/narrow/kernels.h"

namespace {

using namespace plait;
using Floats = std::vector<float>;

std::mt19937 generator(0);
alignas(64) float scratch[scratch_floats];
size_t passed = 0, failed = 0;

Floats random_floats(size_t count, float low = -2, float high = 2) {
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution(low, high)(generator);
  return values;
}

double to_bfloat16(float x) {
  const double unit = std::ldexp(1, std::ilogb(x) - 7);
  return x == 0 ? 0 : std::nearbyint(x / unit) * unit;
}

// A product's result, with a bias as its addend.
struct Result {
  Result(size_t rows, size_t columns)
      : columns(columns), values(rows * columns, NAN), bias(random_floats(columns)) {
    for (size_t i = 0; i < rows; ++i) out.push_back(&values[i * columns]);
    addend.assign(rows, bias.data());
  }

  // Computes it in two windows where it is wide enough, as threads would.
  void fill(auto multiply) {
    const size_t split = columns > 64 ? 64 : columns;
    multiply(Window{0, out.size(), 0, split});
    if (split < columns) multiply(Window{0, out.size(), split, columns});
  }

  void expect(const char* what, size_t inner, auto term, double tolerance = 1e-6) const {
    for (size_t at = 0; at < values.size(); ++at) {
      double sum = bias[at % columns], size = 1;
      for (size_t k = 0; k < inner; ++k) {
        const double product = term(at / columns, k, at % columns);
        sum += product, size += std::abs(product);
      }
      if (std::abs(values[at] - sum) <= tolerance * size) continue;
      std::printf("%s, %zu x %zu x %zu, element %zu: expected %g, got %g\n", what, out.size(),
                  inner, columns, at, sum, values[at]);
      ++failed;
      return;
    }
    ++passed;
  }

  size_t columns;
  Floats values, bias;
  std::vector<float*> out;
  std::vector<const float*> addend;
};

std::vector<const float*> rows_of(const Floats& matrix, size_t rows, size_t width) {
  std::vector<const float*> listed;
  for (size_t i = 0; i < rows; ++i) listed.push_back(matrix.data() + i * width);
  return listed;
}

void test_rounded_floats(size_t rows, size_t inner, size_t columns, Matrix::Layout layout) {
  const bool outer = layout == Matrix::scattered, flipped = layout == Matrix::transposed;
  const Floats a = random_floats(rows * inner), b = random_floats(inner * columns);
  const auto left = outer ? rows_of(a, inner, rows) : rows_of(a, rows, inner);
  const auto right_rows = rows_of(b, inner, columns);
  const Matrix right{layout,
                     inner,
                     columns,
                     b.data(),
                     flipped ? inner : columns,
                     outer ? right_rows.data() : nullptr};
  Result result(rows, columns);
  result.fill([&](Window window) {
    narrow_kernels(Storage::bfloat16)
        .multiply_floats({left.data(), outer, rows, right, result.out.data(), result.addend.data()},
                         window, scratch);
  });
  std::vector<double> x, w;
  for (float value : a) x.push_back(to_bfloat16(value));
  for (float value : b) w.push_back(to_bfloat16(value));
  result.expect("bfloat16", inner, [&](size_t i, size_t k, size_t j) {
    return x[outer ? k * rows + i : i * inner + k] * w[flipped ? j * inner + k : k * columns + j];
  });
}

void expect(bool holds, const char* what, const NarrowMatrix& matrix) {
  ++(holds ? passed : failed);
  if (holds) return;
  std::printf("%s, %zu x %zu: %s\n", format_of(matrix.storage).name, matrix.rows, matrix.columns,
              what);
}

// Products are compared with the decoded weights, and each row with what it gives alone.
void test_product(const NarrowMatrix& matrix, const Floats& weights, size_t rows, bool flipped) {
  const NarrowKernels& kernels = narrow_kernels(matrix.storage);
  const auto multiply = flipped ? kernels.multiply_by_transpose : kernels.multiply;
  const size_t inner = flipped ? matrix.columns : matrix.rows;
  const size_t columns = flipped ? matrix.rows : matrix.columns;
  const Floats a = random_floats(rows * inner);
  const auto left = rows_of(a, rows, inner);
  Result result(rows, columns);
  const Gemm product{
      left.data(),         false, rows, {Matrix::plain, inner, columns}, result.out.data(),
      result.addend.data()};
  result.fill([&](Window window) { multiply(product, matrix, window, scratch); });
  const auto term = [&](size_t i, size_t k, size_t j) {
    return a[i * inner + k] * weights[flipped ? j * inner + k : k * columns + j];
  };
  result.expect(format_of(matrix.storage).name, inner, term, 0.06 / std::sqrt(inner));
  const Floats together = result.values;
  multiply(product, matrix, {rows - 1, rows, 0, columns}, scratch);
  expect(result.values == together, "a row differs when it is alone", matrix);
}

void test_format(Storage storage, size_t rows, size_t inner, size_t columns, double tolerance) {
  struct alignas(64) Line {
    float floats[16];
  };
  const NarrowKernels& kernels = narrow_kernels(storage);
  const Floats given = random_floats(inner * columns);
  std::vector<Line> array(NarrowMatrix::bytes(storage, inner, columns) / sizeof(Line));
  std::vector<Line> room((inner + NarrowMatrix::run_rows) * encoding_floats_per_row / 16);
  const auto matrix = NarrowMatrix::start(array.data(), storage, inner, columns, {false, true});
  kernels.encode({Matrix::plain, inner, columns, given.data(), columns}, matrix, room[0].floats);

  Floats weights(inner * columns), column(inner);
  for (size_t k = 0; k < inner; ++k) kernels.decode_row(matrix, k, &weights[k * columns]);
  double squares = 0;
  bool agree = true;
  for (size_t j = 0; j < columns; ++j) {
    kernels.decode_column(matrix, j, column.data());
    for (size_t k = 0; k < inner; ++k) {
      agree &= column[k] == weights[k * columns + j];
      squares += std::pow(column[k] - given[k * columns + j], 2);
    }
  }
  expect(agree, "its rows and columns disagree", matrix);
  expect(std::sqrt(squares / double(given.size())) < tolerance, "it is far off", matrix);
  for (bool flipped : {false, true}) test_product(matrix, weights, rows, flipped);
}

void test_all_forms(size_t rows, size_t inner, size_t columns) {
  for (Matrix::Layout layout : {Matrix::plain, Matrix::transposed, Matrix::scattered}) {
    test_rounded_floats(rows, inner, columns, layout);
  }
  test_format(Storage::bfloat16, rows, inner, columns, 0.004);
  test_format(Storage::int8, rows, inner, columns, 0.012);
  test_format(Storage::int4, rows, inner, columns, 0.11);
}

}  // namespace

int main() {
  for (size_t rows : {1, 2, 3, 4, 5, 6, 8, 19}) {
    for (size_t inner : {1, 6, 33, 133}) {
      for (size_t columns : {1, 7, 16, 25, 44, 70}) test_all_forms(rows, inner, columns);
    }
  }
  test_all_forms(7, 2100, 83);
  test_all_forms(2, 70, 2100);
  test_all_forms(500, 9, 20);
  test_all_forms(3, 130, 300);
  std::printf("%s and %s: %zu passed, %zu failed\n",
              narrow_kernels(Storage::bfloat16).instruction_set,
              narrow_kernels(Storage::int8).instruction_set, passed, failed);
  return failed != 0;
}

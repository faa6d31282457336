// The bfloat16 and int8 kernels against plain double arithmetic. It also runs under qemu.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "backend/cpu/narrow/kernels.h"

namespace {

using namespace plait;
using Floats = std::vector<float>;

std::mt19937 generator(0);
Floats scratch(scratch_floats, NAN);
size_t passed = 0, failed = 0;

Floats random_floats(size_t count, float low = -2, float high = 2) {
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution(low, high)(generator);
  return values;
}

int random_int(int low, int high) { return std::uniform_int_distribution(low, high)(generator); }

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

  void expect(const char* what, size_t inner, auto term) const {
    for (size_t at = 0; at < values.size(); ++at) {
      double sum = bias[at % columns], size = 1;
      for (size_t k = 0; k < inner; ++k) {
        const double product = term(at / columns, k, at % columns);
        sum += product, size += std::abs(product);
      }
      if (std::abs(values[at] - sum) <= 1e-6 * size) continue;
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

void test_bfloat16(size_t rows, size_t inner, size_t columns, Matrix::Layout layout, bool packs) {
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
  std::vector<uint32_t> packed((columns + 15) / 16 * bfloat16_panel_words(inner), ~0u);
  if (packs) bfloat16_kernels().pack(right, packed.data());
  Result result(rows, columns);
  result.fill([&](Window window) {
    bfloat16_kernels().multiply(
        {left.data(), outer, rows, right, result.out.data(), result.addend.data()},
        packs ? packed.data() : nullptr, window, scratch.data());
  });
  std::vector<double> x, w;
  for (float value : a) x.push_back(to_bfloat16(value));
  for (float value : b) w.push_back(to_bfloat16(value));
  result.expect("bfloat16", inner, [&](size_t i, size_t k, size_t j) {
    return x[outer ? k * rows + i : i * inner + k] * w[flipped ? j * inner + k : k * columns + j];
  });
}

// The inputs are whole numbers that span 126 steps, so quantizing them loses nothing.
void test_int8(size_t rows, size_t inner, size_t columns, int lowest_code, int highest_code) {
  std::vector<int8_t> codes(inner * columns);
  for (int8_t& code : codes) code = int8_t(random_int(lowest_code, highest_code));
  const Floats column_scales = random_floats(columns);
  Floats row_scales(inner), a(rows * inner);
  for (float& scale : row_scales) scale = float(1 << random_int(0, 3));
  for (size_t at = 0; at < a.size(); ++at) {
    const size_t k = at % inner, place = k % Int8Matrix::block_rows;
    const int low = inner > 1 && at / inner % 2 ? -40 : 0;
    const int value = place == 0 ? low + 126 : place == 1 ? low : low + random_int(100, 126);
    a[at] = float(value) / row_scales[k];
  }
  Floats storage(Int8Matrix::bytes(inner, columns) / sizeof(float) + 1);
  Int8Matrix matrix(storage.data(), inner, columns);
  matrix.fill(codes.data(), row_scales.data(), column_scales.data());
  const auto weight = [&](size_t k, size_t j) {
    return double(codes[k * columns + j]) * row_scales[k] * column_scales[j];
  };

  const auto left = rows_of(a, rows, inner);
  Result result(rows, columns);
  result.fill([&](Window window) {
    int8_kernels().multiply({left.data(),
                             false,
                             rows,
                             {Matrix::plain, inner, columns},
                             result.out.data(),
                             result.addend.data()},
                            matrix, window, scratch.data());
  });
  result.expect("int8", inner,
                [&](size_t i, size_t k, size_t j) { return a[i * inner + k] * weight(k, j); });

  Result table(inner, columns);
  table.bias.assign(columns, 0);
  for (size_t k = 0; k < inner; ++k) int8_kernels().decode_row(matrix, k, table.out[k]);
  table.expect("int8 rows", 1, [&](size_t k, size_t, size_t j) { return weight(k, j); });
}

void test_all_forms(size_t rows, size_t inner, size_t columns) {
  test_bfloat16(rows, inner, columns, Matrix::scattered, false);
  for (Matrix::Layout layout : {Matrix::plain, Matrix::transposed}) {
    for (bool packs : {false, true}) test_bfloat16(rows, inner, columns, layout, packs);
  }
  // The codes of one sign lie on both sides of the limit for 16-bit sums.
  for (auto [low, high] : {std::pair{-128, 127}, {-32, 32}, {32, 32}, {33, 33}, {-128, -128}}) {
    test_int8(rows, inner, columns, low, high);
  }
}

}  // namespace

int main() {
  for (size_t rows : {1, 2, 3, 4, 5, 6, 19}) {
    for (size_t inner : {1, 6, 33}) {
      for (size_t columns : {1, 7, 16, 25, 44, 70}) test_all_forms(rows, inner, columns);
    }
  }
  test_all_forms(7, 2100, 83);
  test_all_forms(500, 9, 20);
  test_all_forms(3, 130, 300);
  std::printf("%s and %s: %zu passed, %zu failed\n", bfloat16_kernels().instruction_set,
              int8_kernels().instruction_set, passed, failed);
  return failed != 0;
}

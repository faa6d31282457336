// Products with an int8 matrix, and its rows as floats. Built once for each instruction set.
#include "backend/cpu/narrow/dot_products.h"
#include "backend/cpu/narrow/tiles.h"

namespace plait {
namespace {

// Code c of an input stands for (c - zero) * step.
struct InputScale {
  float step, inverse;
  int32_t zero;
};

// The seven-bit codes of x * weights span its range and zero. A row with NaN or infinity in it gets
// a step of NaN, so that all of its results are NaN. Meanwhile the row `next` is fetched.
PLAIT_INLINE InputScale scale_of(const float* x, const float* weights, size_t count,
                                 const float* next) {
  Vec low{}, high{}, nan_if_not_finite{};
  for_each_vector(count, [&](auto vector) __attribute__((always_inline)) {
    __builtin_prefetch(next + vector.at);
    const Vec value = vector.load(x) * vector.load(weights);
    low = smaller(value, low), high = larger(value, high);
    nan_if_not_finite = Vec(Bits(nan_if_not_finite) | Bits(value - value));
  });
  if (total(nan_if_not_finite) != 0) return {__builtin_nanf(""), 0, 0};
  const float lowest = -largest_lane(-low), highest = largest_lane(high);
  // Rounding `zero` can shift the codes by half a step, so one step is left spare.
  constexpr float steps = Int8Matrix::largest_input_code - 1;
  const float step = highest / steps - lowest / steps;
  const float inverse = step < __FLT_MIN__ ? 0 : 1 / step;
  return {step, inverse, int32_t(0.5f - lowest * inverse)};
}

PLAIT_INLINE void quantize(const float* x, const float* weights, size_t count, InputScale scale,
                           uint8_t* __restrict codes) {
  if (scale.step != scale.step) return void(__builtin_memset(codes, 0, count));
  const float shift = float(scale.zero) + 0.5f;
  for (size_t k = 0; k < count; ++k) {
    codes[k] = uint8_t(int32_t(x[k] * weights[k] * scale.inverse + shift));
  }
}

// With `short_sums`, a whole group of rows is summed in 16 bits before the sums are widened.
template <bool short_sums>
struct Int8 {
  using Sums = Ints;
  static constexpr size_t elements_per_word = Int8Matrix::rows_per_word;
  static constexpr size_t block_words = Int8Matrix::block_rows / elements_per_word;
  static constexpr size_t words_per_step =
      short_sums ? Int8Matrix::group_rows / elements_per_word : 1;
  // As many sums as the registers hold.
  static constexpr size_t tile_vectors = lanes == 8 ? 2 : 4;
  static constexpr size_t tile_rows = has_int8_dot || lanes == 16 ? 6 : lanes == 8 ? 3 : 2;

  template <size_t rows, size_t vectors>
  PLAIT_INLINE static void step(Ints (&sums)[rows][vectors], const uint32_t* left, Panels right) {
    if constexpr (short_sums) {
      Shorts halves[rows][vectors] = {};
#pragma GCC unroll 4
      for (size_t k = 0; k < words_per_step; ++k) {
        add_dots(halves, left, right, k,
                 [](Shorts sum, Bits a, Bits b) { return in_order(sum + pair_products(a, b)); });
      }
#pragma GCC unroll 6
      for (size_t i = 0; i < rows; ++i) {
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; ++v) sums[i][v] += add_halves(halves[i][v]);
      }
    } else {
      add_dots(sums, left, right, 0, [](Ints sum, Bits a, Bits b) { return dot_int8(sum, a, b); });
    }
  }

  void encode_left(Range rows, uint32_t* left) {
    const auto row = [&](size_t i) {
      return product.left[rows.first + min(i, rows.count - 1)] + inner.first;
    };
    const float* weights = matrix.row_scales + inner.first;
    scales[0] = scale_of(row(0), weights, inner.count, row(1));
    for (size_t i = 0; i < rows.count; ++i) {
      // A scale ends in slow divisions, so it is begun a row early.
      if (i + 1 < rows.count)
        scales[i + 1] = scale_of(row(i + 1), weights, inner.count, row(i + 2));
      auto* codes = reinterpret_cast<uint8_t*>(left + i * left_stride);
      quantize(row(i), weights, inner.count, scales[i], codes);
      __builtin_memset(codes + inner.count, 0, Int8Matrix::group_rows);
    }
    column_sums = matrix.column_sums + inner.first / Int8Matrix::block_rows * matrix.padded_columns;
    column_scales = matrix.column_scales;
  }

  bool right_is_stored() const { return true; }
  Panels right(Range columns) const {
    return {matrix.words + columns.first / panel_columns * matrix.panel_words +
                inner.first / elements_per_word * panel_columns,
            matrix.panel_words};
  }

  PLAIT_INLINE Vec result(Ints sums, size_t row, size_t column) const {
    const auto totals = Ints(load_words(reinterpret_cast<const uint32_t*>(column_sums) + column));
    return __builtin_convertvector(sums - scales[row].zero * totals, Vec) * scales[row].step *
           FullVector{column}.load(column_scales);
  }

  Int8(const Gemm& product, const Int8Matrix& matrix) : product(product), matrix(matrix) {}

  const Gemm& product;
  const Int8Matrix& matrix;
  Range inner;
  const int32_t* column_sums;
  const float* column_scales;
  InputScale scales[most_left_rows];
};

template <bool short_sums>
void multiply_as(const Gemm& product, const Int8Matrix& right, Window window, float* scratch) {
  static_assert(most_left_rows * left_stride <= scratch_floats);
  Int8<short_sums> format(product, right);
  multiply_blocks(format, product, window, reinterpret_cast<uint32_t*>(scratch));
}

void multiply(const Gemm& product, const Int8Matrix& right, Window window, float* scratch) {
  if constexpr (!has_int8_dot) {
    if (*right.sums_fit_16_bits) return multiply_as<true>(product, right, window, scratch);
  }
  multiply_as<false>(product, right, window, scratch);
}

void decode_row(const Int8Matrix& matrix, size_t row, float* to) {
  const uint32_t* words = matrix.words + row / Int8Matrix::rows_per_word * panel_columns;
  const auto shift = uint32_t(24 - 8 * (row % Int8Matrix::rows_per_word));
  const float scale = matrix.row_scales[row];
  const Panels panels{words, matrix.panel_words};
  for_each_vector(matrix.columns, [&](auto vector) __attribute__((always_inline)) {
    const Ints codes = Ints(panels.load(0, vector.at / lanes) << shift) >> 24;
    vector.store(to, __builtin_convertvector(codes, Vec) * scale *
                         FullVector{vector.at}.load(matrix.column_scales));
  });
}

}  // namespace

extern constinit const Int8Kernels PLAIT_TABLE = {PLAIT_NAME, decode_row, multiply};

}  // namespace plait

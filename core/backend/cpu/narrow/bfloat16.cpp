// Products whose two sides are rounded to bfloat16. Built once for each instruction set.
#include "backend/cpu/narrow/dot_products.h"
#include "backend/cpu/narrow/tiles.h"

namespace plait {
namespace {

// Both round to the nearest bfloat16, with ties to even, and NaN stays NaN. `interleaved` puts a[i]
// and b[i] in word i, and `joined` lays `b` after `a`, so that neighbours share a word.
#if defined(__AVX512BF16__)
PLAIT_INLINE Bits joined(Vec a, Vec b) { return Bits(_mm512_cvtne2ps_pbh(b, a)); }
PLAIT_INLINE Bits interleaved(Vec a, Vec b) {
  const Ints order = lane_numbers() | (lane_numbers() + int32_t(lanes)) << 16;
  return Bits(_mm512_permutexvar_epi16(__m512i(order), __m512i(joined(a, b))));
}
#else
PLAIT_INLINE Bits in_upper_half(Vec x) {
  const Bits bits = Bits(x);
  return x == x ? bits + 0x7fff + (bits >> 16 & 1) : splat_word(0x7fc00000);
}
PLAIT_INLINE Bits interleaved(Vec a, Vec b) {
  return in_upper_half(a) >> 16 | (in_upper_half(b) & 0xffff0000);
}
constexpr size_t even_lane(size_t lane) { return 2 * lane; }
constexpr size_t odd_lane(size_t lane) { return 2 * lane + 1; }
PLAIT_INLINE Bits joined(Vec a, Vec b) {
  return interleaved(shuffle<even_lane>(a, b, each_lane), shuffle<odd_lane>(a, b, each_lane));
}
#endif

// The vector at `at` of an array of `count` floats that is followed by zeros.
PLAIT_INLINE Vec load_or_zeros(const float* x, size_t at, size_t count) {
  return at + lanes <= count ? FullVector{at}.load(x)
         : at < count        ? PartialVector{at, count - at}.load(x)
                             : Vec{};
}

// The vector of words that starts at word `at`, when neighbours in `x` share a word.
PLAIT_INLINE Bits words_along(const float* x, size_t at, size_t count) {
  if (2 * (at + lanes) <= count) [[likely]] {
    return joined(FullVector{2 * at}.load(x), FullVector{2 * at + lanes}.load(x));
  }
  return joined(load_or_zeros(x, 2 * at, count), load_or_zeros(x, 2 * at + lanes, count));
}

constexpr size_t block_words = 256;

// Neighbouring rows share words.
void pack_rows(const Matrix matrix, Range rows, Range columns, uint32_t* panels, size_t stride) {
  const auto row_at = [&](size_t k) {
    k = rows.first + min(k, rows.count - 1);
    return (matrix.rows ? matrix.rows[k] : matrix.data + k * matrix.stride) + columns.first;
  };
  for (size_t k = 0; k < rows.count; k += 2, panels += panel_columns) {
    const float *even = row_at(k), *odd = row_at(k + 1);
    const float *later_even = row_at(k + 8), *later_odd = row_at(k + 9);
    const bool has_odd = k + 1 < rows.count;
    for_each_vector(columns.count, [&](auto vector) __attribute__((always_inline)) {
      const size_t at = vector.at;
      __builtin_prefetch(later_even + at), __builtin_prefetch(later_odd + at);
      store_words(panels + at / panel_columns * stride + at % panel_columns,
                  interleaved(vector.load(even), has_odd ? vector.load(odd) : Vec{}));
    });
  }
}

void pack_transposed(const Matrix matrix, Range rows, Range columns, uint32_t* panels,
                     size_t stride) {
  const size_t depth = divide_up(rows.count, 2);
  for (size_t at = 0; at < columns.count; at += lanes) {
    const size_t column = columns.first + at;
    const float* from = matrix.data + column * matrix.stride + rows.first;
    const size_t ahead = column + 2 * lanes <= matrix.columns ? lanes * matrix.stride : 0;
    uint32_t* to = panels + at / panel_columns * stride + at % panel_columns;
    for (size_t top = 0; top < depth; top += lanes) {
      transpose_part(
          columns.count - at, depth - top,
          [&](size_t j) __attribute__((always_inline)) {
            const float* run = from + j * matrix.stride;
            __builtin_prefetch(run + ahead + 2 * top, 0, 2);
            __builtin_prefetch(run + ahead + 2 * top + lanes, 0, 2);
            return words_along(run, top, rows.count);
          },
          [&](size_t k, Bits words) { store_words(to + (top + k) * panel_columns, words); });
    }
  }
}

// Writes the panels of a part of the matrix. The last is padded with zeros to a whole vector.
void pack_part(const Matrix& matrix, Range rows, Range columns, uint32_t* panels, size_t stride) {
  (matrix.layout == Matrix::transposed ? pack_transposed : pack_rows)(matrix, rows, columns, panels,
                                                                      stride);
}

void pack(const Matrix& matrix, uint32_t* packed) {
  constexpr size_t strip = 16 * panel_columns;
  const size_t stride = bfloat16_panel_words(matrix.inner);
  for (size_t left = 0; left < matrix.columns; left += strip) {
    pack_part(matrix, {0, matrix.inner}, {left, min(strip, matrix.columns - left)},
              packed + left / panel_columns * stride, stride);
  }
}

struct Bfloat16 {
  using Sums = Vec;
  static constexpr size_t elements_per_word = 2, words_per_step = 1;
  static constexpr size_t block_words = plait::block_words;
  // As many sums as the registers hold.
  static constexpr size_t tile_vectors = lanes == 8 ? 2 : 4;
#if defined(__aarch64__) || PLAIT_LANES == 16
  static constexpr size_t tile_rows = 6;
#else
  static constexpr size_t tile_rows = lanes == 8 ? 4 : 2;
#endif

  template <size_t rows, size_t vectors>
  PLAIT_INLINE static void step(Vec (&sums)[rows][vectors], const uint32_t* left, Panels right) {
    add_dots(sums, left, right, 0, [](Vec sum, Bits a, Bits b) { return dot_bfloat16(sum, a, b); });
  }

  void encode_left(Range rows, uint32_t* left) const {
    product.left_transposed ? encode_columns(rows, left) : encode_rows(rows, left);
  }

  void encode_rows(Range rows, uint32_t* left) const {
    const size_t count = inner.count;
    for (size_t i = 0; i < rows.count; ++i, left += left_stride) {
      const float* row = product.left[rows.first + i] + inner.first;
      const float* later = product.left[rows.first + min(i + 2, rows.count - 1)] + inner.first;
      for (size_t at = 0; 2 * at < count; at += lanes) {
        __builtin_prefetch(later + 2 * at), __builtin_prefetch(later + 2 * at + lanes);
        store_words(left + at, words_along(row, at, count));
      }
    }
  }

  void encode_columns(Range rows, uint32_t* left) const {
    const size_t count = inner.count, depth = divide_up(count, 2);
    for (size_t word = 0; word < depth; word += lanes) {
      const float* const* columns = product.left + inner.first + 2 * word;
      for_each_vector(rows.count, [&](auto vector) __attribute__((always_inline)) {
        const auto column = [&](size_t k) __attribute__((always_inline)) {
          __builtin_prefetch(columns[k] + rows.first + vector.at + 2 * line_words);
          return vector.load(columns[k] + rows.first);
        };
        transpose_part(
            depth - word, rows.count - vector.at,
            [&](size_t k) __attribute__((always_inline)) {
              return interleaved(column(2 * k),
                                 2 * (word + k) + 1 < count ? column(2 * k + 1) : Vec{});
            },
            [&](size_t i, Bits words) {
              store_words(left + (vector.at + i) * left_stride + word, words);
            });
      });
    }
  }

  bool right_is_stored() const { return packed; }
  Panels right(Range columns) const {
    const size_t stride = bfloat16_panel_words(packed ? product.right.inner : inner.count);
    if (packed) {
      return {packed + columns.first / panel_columns * stride + inner.first / 2 * panel_columns,
              stride};
    }
    pack_part(product.right, inner, columns, spare, stride);
    return {spare, stride};
  }

  PLAIT_INLINE Vec result(Vec sums, size_t, size_t) const { return sums; }

  const Gemm& product;
  const uint32_t* packed;
  uint32_t* spare;  // Room for the panels of one block.
  Range inner;
};

void multiply(const Gemm& product, const uint32_t* packed, Window window, float* scratch) {
  constexpr size_t spare_words = right_block_words + 4 * lanes * block_words;
  static_assert(spare_words + most_left_rows * left_stride <= scratch_floats);
  auto* words = reinterpret_cast<uint32_t*>(scratch);
  Bfloat16 format{product, packed, words};
  multiply_blocks(format, product, window, words + spare_words);
}

}  // namespace

extern constinit const Bfloat16Kernels PLAIT_TABLE = {PLAIT_NAME, pack, multiply};

}  // namespace plait

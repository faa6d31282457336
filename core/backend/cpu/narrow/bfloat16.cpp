// Products whose two sides are rounded to bfloat16. Built once for each instruction set.
#include "backend/cpu/narrow/dot_products.h"
#include "backend/cpu/narrow/tiles.h"

namespace plait {
namespace {

// Leaves the nearest bfloat16 in the upper half of each word. Ties go to even, and NaN stays NaN.
PLAIT_INLINE Bits rounded(Vec x) {
  const Bits bits = Bits(x);
  return x == x ? bits + 0x7fff + (bits >> 16 & 1) : splat_word(0x7fc00000);
}

// Neighbours in `x` share a word. It may write a vector's worth past the last word.
void encode_run(const float* x, size_t count, uint32_t* words) {
  using Halves = uint16_t __attribute__((vector_size(2 * lanes)));
  for_each_vector(count, [&](auto vector) __attribute__((always_inline)) {
    const Halves halves = __builtin_convertvector(rounded(vector.load(x)) >> 16, Halves);
    __builtin_memcpy(words + vector.at / 2, &halves, sizeof halves);
  });
}

// Writes panels for some columns of the rows that row_at(k) gives. Neighbouring rows share words.
PLAIT_INLINE void encode_rows(auto row_at, Range rows, Range columns, uint32_t* panels,
                              size_t stride) {
  const size_t padded = divide_up(columns.count, panel_columns) * panel_columns;
  for (size_t k = 0; k < rows.count; k += 2, panels += panel_columns) {
    const float* even = row_at(rows.first + k) + columns.first;
    const float* odd = k + 1 < rows.count ? row_at(rows.first + k + 1) + columns.first : nullptr;
    const auto store = [&](size_t at, Bits words) __attribute__((always_inline)) {
      __builtin_memcpy(panels + at / panel_columns * stride + at % panel_columns, &words,
                       sizeof words);
    };
    for (size_t at = columns.count / lanes * lanes; at < padded; at += lanes) store(at, Bits{});
    for_each_vector(columns.count, [&](auto vector) __attribute__((always_inline)) {
      const Bits upper = odd ? rounded(vector.load(odd)) & 0xffff0000 : Bits{};
      store(vector.at, upper | rounded(vector.load(even)) >> 16);
    });
  }
}

// Transposes whole squares of four by four words, enough to cover `rows` by `columns`.
void transpose_words(const uint32_t* from, size_t from_stride, uint32_t* to, size_t to_stride,
                     size_t rows, size_t columns) {
  for (size_t row = 0; row < rows; row += 4) {
    for (size_t column = 0; column < columns; column += 4) {
      Quad square[4];
      for (size_t i = 0; i < 4; ++i) {
        __builtin_memcpy(&square[i], from + (row + i) * from_stride + column, sizeof(Quad));
      }
      transpose(square);
      for (size_t i = 0; i < 4; ++i) {
        __builtin_memcpy(to + (column + i) * to_stride + row, &square[i], sizeof(Quad));
      }
    }
  }
}

constexpr size_t block_words = 256;

// Writes the panels of a part of the matrix, which has at most one block of rows.
void pack_part(const Matrix& matrix, Range rows, Range columns, uint32_t* panels, size_t stride) {
  if (matrix.layout != Matrix::transposed) {
    const auto row_at = [&](size_t k) {
      return matrix.rows ? matrix.rows[k] : matrix.data + k * matrix.stride;
    };
    return encode_rows(row_at, rows, columns, panels, stride);
  }
  constexpr size_t run_stride = block_words + line_words;
  const size_t depth = divide_up(rows.count, 2);
  uint32_t runs[panel_columns * run_stride];
  for (size_t left = 0; left < columns.count; left += panel_columns, panels += stride) {
    for (size_t j = 0; j < panel_columns; ++j) {
      const size_t column = columns.first + min(left + j, columns.count - 1);
      encode_run(matrix.data + column * matrix.stride + rows.first, rows.count,
                 runs + j * run_stride);
    }
    transpose_words(runs, run_stride, panels, panel_columns, panel_columns, depth);
  }
}

void pack(const Matrix& matrix, uint32_t* packed) {
  constexpr size_t strip = 16 * panel_columns;
  const size_t stride = bfloat16_panel_words(matrix.inner);
  for (size_t left = 0; left < matrix.columns; left += strip) {
    for (size_t top = 0; top < matrix.inner; top += 2 * block_words) {
      pack_part(matrix, {top, min(2 * block_words, matrix.inner - top)},
                {left, min(strip, matrix.columns - left)},
                packed + left / panel_columns * stride + top / 2 * panel_columns, stride);
    }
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
    if (!product.left_transposed) {
      for (size_t i = 0; i < rows.count; ++i) {
        encode_run(product.left[rows.first + i] + inner.first, inner.count, left + i * left_stride);
      }
      return;
    }
    const auto column_at = [&](size_t k) { return product.left[k]; };
    for (size_t top = 0; top < rows.count; top += panel_columns) {
      const size_t height = min(panel_columns, rows.count - top);
      encode_rows(column_at, inner, {rows.first + top, height}, spare, 0);
      transpose_words(spare, panel_columns, left + top * left_stride, left_stride,
                      divide_up(inner.count, 2), height);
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
  static_assert(most_left_rows % 4 == 0 &&
                spare_words + most_left_rows * left_stride <= scratch_floats);
  auto* words = reinterpret_cast<uint32_t*>(scratch);
  Bfloat16 format{product, packed, words};
  multiply_blocks(format, product, window, words + spare_words);
}

}  // namespace

extern constinit const Bfloat16Kernels PLAIT_TABLE = {PLAIT_NAME, pack, multiply};

}  // namespace plait

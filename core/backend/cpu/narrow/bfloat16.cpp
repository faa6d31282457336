// Products whose two sides are rounded to bfloat16, and that format of weights. Built once for each
// instruction set.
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

// The vector of words that starts at word `at`, when neighbours in `x` share a word.
PLAIT_INLINE Bits words_along(const float* x, size_t at, size_t count) {
  if (2 * (at + lanes) <= count) [[likely]] {
    return joined(FullVector{2 * at}.load(x), FullVector{2 * at + lanes}.load(x));
  }
  return joined(load_or_zeros(x, 2 * at, count), load_or_zeros(x, 2 * at + lanes, count));
}

// Neighbouring rows share words.
void pack_rows(const Matrix matrix, Range rows, Range columns, Panel panel) {
  const auto row_at = [&](size_t k) {
    k = rows.first + min(k, rows.count - 1);
    return (matrix.rows ? matrix.rows[k] : matrix.data + k * matrix.stride) + columns.first;
  };
  for (size_t k = 0; k < rows.count; k += 2) {
    const float *even = row_at(k), *odd = row_at(k + 1);
    const float *later_even = row_at(k + 8), *later_odd = row_at(k + 9);
    const bool has_odd = k + 1 < rows.count;
    for_each_vector(columns.count, [&](auto vector) __attribute__((always_inline)) {
      const size_t at = vector.at;
      __builtin_prefetch(later_even + at), __builtin_prefetch(later_odd + at);
      store_words(panel.address(k / 2, at),
                  interleaved(vector.load(even), has_odd ? vector.load(odd) : Vec{}));
    });
  }
}

void pack_transposed(const Matrix matrix, Range rows, Range columns, Panel panel) {
  const size_t depth = divide_up(rows.count, 2);
  for (size_t at = 0; at < columns.count; at += lanes) {
    const size_t column = columns.first + at;
    const float* from = matrix.data + column * matrix.stride + rows.first;
    const size_t ahead = column + 2 * lanes <= matrix.columns ? lanes * matrix.stride : 0;
    for (size_t top = 0; top < depth; top += lanes) {
      transpose_part(
          columns.count - at, depth - top,
          [&](size_t j) __attribute__((always_inline)) {
            const float* run = from + j * matrix.stride;
            __builtin_prefetch(run + ahead + 2 * top, 0, 2);
            __builtin_prefetch(run + ahead + 2 * top + lanes, 0, 2);
            return words_along(run, top, rows.count);
          },
          [&](size_t k, Bits words) { store_words(panel.address(top + k, at), words); });
    }
  }
}

// Writes a panel, whose columns are padded with zeros to a whole vector.
void pack_panel(const Matrix& matrix, Range rows, Range columns, Panel panel) {
  (matrix.layout == Matrix::transposed ? pack_transposed : pack_rows)(matrix, rows, columns, panel);
}

size_t encode(const Matrix& from, const NarrowMatrix& to, float*) {
  for_each_panel({0, 0, 0, to.columns}, [&](Range columns) {
    pack_panel(from, {0, to.rows}, columns, panel_at(to, 0, columns.first));
  });
  return 0;
}

void decode_row(const NarrowMatrix& matrix, size_t row, float* to) {
  for_each_vector(matrix.columns, [&](auto vector) __attribute__((always_inline)) {
    const Bits words = panel_at(matrix, row / 2, vector.at).load(0, 0);
    vector.store(to, Vec(row % 2 ? words & 0xffff0000 : words << 16));
  });
}

void decode_column(const NarrowMatrix& matrix, size_t column, float* to) {
  const Panel panel = panel_at(matrix, 0, column);
  for (size_t row = 0; row < matrix.rows; ++row) {
    const uint32_t word = *panel.address(row / 2, 0);
    to[row] = __builtin_bit_cast(float, row % 2 ? word & 0xffff0000 : word << 16);
  }
}

void encode_rows(const Gemm& product, Range rows, Range inner, uint32_t* left) {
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

void encode_columns(const Gemm& product, Range rows, Range inner, uint32_t* left) {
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

struct Bfloat16 {
  using Sums = Vec;
  static constexpr size_t left_words = 1, right_lines = 1;
  static constexpr size_t tile_vectors = lanes == 8 ? 2 : 4;
#if defined(__aarch64__) || PLAIT_LANES == 16
  static constexpr size_t tile_rows = 6;
#else
  static constexpr size_t tile_rows = lanes == 8 ? 4 : 2;
#endif

  PLAIT_INLINE Vec start(size_t) const { return Vec{}; }

  template <size_t rows, size_t vectors>
  PLAIT_INLINE static void step(Vec (&sums)[rows][vectors], const uint32_t* left, size_t word,
                                Panel right, Upcoming& upcoming) {
    upcoming.fetch();
    add_dots(
        sums, left + word, [&](size_t v) { return right.load(0, v); },
        [](Vec sum, Bits a, Bits b) { return dot_bfloat16(sum, a, b); });
  }

  PLAIT_INLINE Vec result(Vec sums, size_t, size_t) const { return sums; }
};

// multiply_one(layer, columns, room) does one panel.
PLAIT_INLINE void multiply_panels(const Gemm& product, Window window, float* scratch,
                                  auto multiply_one) {
  Room& room = *reinterpret_cast<Room*>(scratch);
  for_each_layer(product, window, 2, room, [&](const Layer& layer) {
    (product.left_transposed ? encode_columns : encode_rows)(product, layer.rows, layer.inner,
                                                             room.left);
    for_each_panel(window, [&](Range columns) { multiply_one(layer, columns, room); });
  });
}

void multiply(const Gemm& product, const NarrowMatrix& matrix, Window window, float* scratch) {
  multiply_panels(product, window, scratch, [&](const Layer& layer, Range columns, Room&) {
    const Range lines{layer.inner.first / 2, layer.depth};
    multiply_panel(Bfloat16{}, layer, columns, panel_at(matrix, lines.first, columns.first),
                   words_after(matrix, lines, columns, window));
  });
}

// Writes the transpose of some lines of a panel. Two neighbouring words are a square of elements,
// which moves as a whole.
void transpose_lines(Panel from, size_t lines, size_t width, Panel to) {
  using Squares = uint16_t __attribute__((vector_size(16)));
  for (size_t line = 0; line < lines; ++line) {
#pragma GCC unroll 4
    for (size_t at = 0; at < width; at += 4) {
      Squares two;
      __builtin_memcpy(&two, from.address(line, at), sizeof two);
      two = __builtin_shufflevector(two, two, 0, 2, 1, 3, 4, 6, 5, 7);
      const auto* bytes = reinterpret_cast<const char*>(&two);
      __builtin_memcpy(to.address(at / 2, 2 * line), bytes, 8);
      __builtin_memcpy(to.address(at / 2 + 1, 2 * line), bytes + 8, 8);
    }
  }
}

void multiply_by_transpose(const Gemm& product, const NarrowMatrix& matrix, Window window,
                           float* scratch) {
  multiply_panels(product, window, scratch, [&](const Layer& layer, Range columns, Room& room) {
    const Range lines{columns.first / 2, divide_up(columns.count, 2)};
    const Window across{0, 0, layer.inner.first, layer.inner.first + layer.inner.count};
    const Panel panel{room.panel, panel_columns};
    for_each_panel(across, [&](Range part) {
      const Words next = words_after(matrix, lines, part, across);
      fetch(next.first, next.count);
      transpose_lines(panel_at(matrix, lines.first, part.first), lines.count, part.count,
                      panel.from((part.first - across.left) / 2, 0));
    });
    multiply_panel(Bfloat16{}, layer, columns, panel);
  });
}

void multiply_floats(const Gemm& product, Window window, float* scratch) {
  multiply_panels(product, window, scratch, [&](const Layer& layer, Range columns, Room& room) {
    const Panel panel{room.panel, panel_columns};
    pack_panel(product.right, layer.inner, columns, panel);
    multiply_panel(Bfloat16{}, layer, columns, panel);
  });
}

}  // namespace

extern constinit const NarrowKernels PLAIT_TABLE = {PLAIT_NAME,     encode,   decode_row,
                                                    decode_column,  multiply, multiply_by_transpose,
                                                    multiply_floats};

}  // namespace plait

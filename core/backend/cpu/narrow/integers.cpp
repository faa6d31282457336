// Products with an int8 or int4 matrix, and its rows as floats. Built once for each instruction
// set.
#include "backend/cpu/narrow/dot_products.h"
#include "backend/cpu/narrow/encoding.h"

namespace plait {
namespace {

// The line of a panel at which a run of rows starts.
PLAIT_INLINE size_t line_of(const NarrowMatrix& matrix, size_t row) {
  return row / run_rows * (matrix.storage == Storage::int4 ? int4_group_lines : run_words);
}

PLAIT_INLINE bool is_rotated(const NarrowMatrix& matrix, size_t row) {
  return matrix.header.rotated && (row | (run_rows - 1)) < matrix.rows;
}

// Some runs of a panel, as the lines that int8 has. Those of int4 are unpacked into `room`.
Panel as_int8(const NarrowMatrix& matrix, Panel stored, size_t runs, size_t width, uint32_t* room) {
  if (matrix.storage == Storage::int8) return stored;
  for (size_t run = 0; run < runs; ++run, stored = stored.from(int4_group_lines, 0)) {
    const Panel to{room + run * run_words * panel_columns, panel_columns};
    for (size_t v = 0; v * lanes < width; ++v) {
      const Nibbles low(stored.load(0, v), 0), high(stored.load(0, v), 1);
#pragma GCC unroll 8
      for (size_t line = 0; line < run_words / 2; ++line) {
        const Bits words = stored.load(1 + line, v);
        store_words(to.address(line, v * lanes), low.bytes(words));
        store_words(to.address(line + run_words / 2, v * lanes), high.bytes(words));
      }
    }
  }
  return {room, panel_columns};
}

struct alignas(Vec) UnpackedRun {
  uint32_t words[run_words * panel_columns];
};

PLAIT_INLINE Ints larger_integers(Ints a, Ints b) { return a > b ? a : b; }

// What a product keeps of a row of its left side, beside the codes.
struct Input {
  float step;
  float along_offsets;  // Its dot product with the offsets, which takes no rounding.
  int32_t first_sum;    // Cancels the excess of the weights.
};

// What the left side's columns are multiplied by: the vectors of the matrix's inner axis.
struct InputForm {
  const float *scales, *offsets;
  bool rotates;
};

// A row on its way to codes. The lanes of its vectors have yet to be combined.
struct ScaledRow {
  float* values;
  Ints largest;  // As integers, the bits of NaN are larger than those of any number.
  Vec along_offsets;
  Ints sums;
};

// Meanwhile the row `next` is fetched.
PLAIT_INLINE void scale_row(const float* x, size_t count, InputForm form, const float* next,
                            ScaledRow& row) {
  float* const values = row.values;
  Vec along[run_vectors] = {};
  Ints largest{};
  const auto add_run = [&](size_t at, bool rotated, auto load) __attribute__((always_inline)) {
    Vec run[run_vectors];
#pragma GCC unroll 4
    for (size_t v = 0; v < run_vectors; ++v) {
      const FullVector vector{at + v * lanes};
      if (v * lanes % line_words == 0) __builtin_prefetch(next + vector.at);
      const Vec value = load(vector.at);
      along[v] += value * vector.load(form.offsets);
      run[v] = value * vector.load(form.scales);
    }
    if (rotated) rotate(run);
#pragma GCC unroll 4
    for (size_t v = 0; v < run_vectors; ++v) {
      FullVector{at + v * lanes}.store(values, run[v]);
      largest = larger_integers(Ints(absolute(run[v])), largest);
    }
  };
  size_t first = 0;
  for (; first + run_rows <= count; first += run_rows) {
    add_run(first, form.rotates, [&](size_t at) { return FullVector{at}.load(x); });
  }
  if (first < count) add_run(first, false, [&](size_t at) { return load_or_zeros(x, at, count); });
  row.largest = largest, row.along_offsets = sum_by_halves<run_vectors>(along);
}

PLAIT_INLINE void round_row(ScaledRow& row, size_t count, float inverse_step, uint32_t* words) {
  const float* __restrict values = row.values;
  auto* __restrict codes = reinterpret_cast<uint8_t*>(words);
  Ints sums{};
  for (size_t at = 0; at < count; at += run_rows, values += run_rows, codes += run_rows) {
    for (size_t k = 0; k < run_rows; ++k) {
      codes[k] = uint8_t(__builtin_bit_cast(uint32_t, values[k] * inverse_step + rounder));
    }
    for (size_t word = 0; excess_of_weights && word < run_words; word += lanes) {
      const Bits written = load_words(reinterpret_cast<uint32_t*>(codes) + word);
      sums = dot_int8(sums, written, splat_word(0x01010101));
    }
  }
  row.sums = sums;
}

// Leaves only what rounding a row would lose, and gives the step that suits that.
float keep_remainder(ScaledRow& row, size_t padded, float step) {
  const float inverse_step = inverse_of(step);
  for (size_t at = 0; at < padded; at += lanes) {
    const Vec steps = FullVector{at}.load(row.values) * inverse_step;
    FullVector{at}.store(row.values, (steps - rounded(steps)) * step);
  }
  row.along_offsets = Vec{};
  return step * (0.5f / largest_code);
}

// Rounds a layer's rows to eight bits. A row with NaN or infinity in it gets a step of NaN, so that
// all of its results are NaN. Combining lanes is slow to finish, so a few rows go abreast.
void quantize_rows(const Gemm& product, const Layer& layer, InputForm form, Room& room,
                   Input* inputs, bool remainders = false) {
  constexpr size_t abreast = sizeof room.floats / sizeof(float) / (4 * layer_words);
  const auto [first, count] = layer.inner;
  const size_t height = layer.rows.count, padded = divide_up(count, run_rows) * run_rows;
  const float* const* left = product.left + layer.rows.first;
  form.scales += first, form.offsets += first;
  for (size_t top = 0; top < height; top += abreast, inputs += abreast) {
    const size_t together = min(abreast, height - top);
    ScaledRow rows[abreast];
    float inverse_steps[abreast];
    for (size_t i = 0; i < together; ++i) {
      rows[i].values = room.floats + i * padded;
      scale_row(left[top + i] + first, count, form, left[min(top + i + 3, height - 1)] + first,
                rows[i]);
    }
    for (size_t i = 0; i < together; ++i) {
      const float size = across(Vec(rows[i].largest), [](Vec a, Vec b) {
        return Vec(larger_integers(Ints(a), Ints(b)));
      });
      inputs[i].step = size < infinity ? size * (1 / largest_code) : __builtin_nanf("");
      if (remainders) inputs[i].step = keep_remainder(rows[i], padded, inputs[i].step);
      inverse_steps[i] = inverse_of(inputs[i].step);
    }
    for (size_t i = 0; i < together; ++i) {
      round_row(rows[i], count, inverse_steps[i], room.left + (top + i) * left_stride);
    }
    for (size_t i = 0; i < together; ++i) {
      const float sum = total_by_halves(__builtin_convertvector(rows[i].sums, Vec));
      inputs[i].first_sum = -excess_of_weights * int32_t(sum);
      inputs[i].along_offsets = total_by_halves(rows[i].along_offsets);
    }
  }
}

struct Int8 {
  using Sums = Ints;
  static constexpr size_t left_words = 1, right_lines = 1;
  static constexpr size_t tile_vectors = lanes == 8 ? 2 : 4;
  static constexpr size_t tile_rows = has_int8_dot || lanes == 16 ? 6 : lanes == 8 ? 4 : 2;

  PLAIT_INLINE Ints start(size_t row) const { return inputs[row].first_sum - Ints{}; }

  template <size_t rows, size_t vectors>
  PLAIT_INLINE static void step(Ints (&sums)[rows][vectors], const uint32_t* left, size_t word,
                                Panel right, Upcoming& upcoming) {
    upcoming.fetch();
    add_dots(
        sums, left + word, [&](size_t v) { return right.load(0, v); },
        [](Ints sum, Bits x, Bits w) { return dot_int8(sum, x, w); });
  }

  PLAIT_INLINE Vec result(Ints sums, size_t row, size_t column) const {
    const FullVector vector{column};
    return __builtin_convertvector(sums, Vec) * inputs[row].step * vector.load(scales) +
           inputs[row].along_offsets * vector.load(offsets);
  }

  const Input* inputs;
  const float *scales, *offsets;
};

// Without dot product instructions, nibbles multiply faster than bytes, since a whole half of a
// group sums in 16 bits. Its step and its base then apply to the sums, with the same result.
struct Int4BySums : Int8 {
  static constexpr size_t left_words = run_words, right_lines = int4_group_lines;
  static constexpr size_t tile_rows = lanes == 8 ? 4 : 2;

  // Puts the sums of each run's halves after the words of a row of the left side.
  static void add_sums(uint32_t* row, size_t runs) {
    for (size_t half = 0; half < 2 * runs; ++half) {
      const auto* codes = reinterpret_cast<const int8_t*>(row) + half * run_rows / 2;
      int16_t sum = 0;
      for (size_t k = 0; k < run_rows / 2; ++k) sum += codes[k];
      __builtin_memcpy(reinterpret_cast<char*>(row + layer_words) + 2 * half, &sum, sizeof sum);
    }
  }

  template <size_t rows, size_t vectors>
  PLAIT_INLINE static void step(Ints (&sums)[rows][vectors], const uint32_t* left, size_t word,
                                Panel right, Upcoming& upcoming) {
    add_dots(
        sums, left + layer_words + word / run_words,
        [&](size_t v) { return Bits(Shorts(right.load(0, v) >> 8 & 0x00ff00ff) - 128); },
        [](Ints sum, Bits x, Bits bases) { return sum + dot_int16(Shorts(x), Shorts(bases)); });
#pragma GCC unroll 2
    for (uint32_t half = 0; half < 2; ++half) {
      Shorts pairs[rows][vectors] = {};
#pragma GCC unroll 1
      for (size_t line = 1; line < int4_group_lines; ++line, ++word) {
        upcoming.fetch();
        add_dots(
            pairs, left + word,
            [&](size_t v) { return right.load(line, v) >> 4 * half & 0x0f0f0f0f; },
            [](Shorts sum, Bits x, Bits nibbles) { return sum + pair_products(x, nibbles); });
      }
#pragma GCC unroll 4
      for (size_t v = 0; v < vectors; ++v) {
        const Bits step = right.load(0, v) >> 16 * half & 0xff;
#pragma GCC unroll 6
        for (size_t i = 0; i < rows; ++i)
          sums[i][v] += dot_int16(pairs[i][v], Shorts(step | step << 16));
      }
    }
  }
};

// Unpacks the nibbles in registers, for rows that are too few to share an unpacked panel.
struct Int4 : Int8 {
  static constexpr size_t left_words = run_words, right_lines = int4_group_lines;
  static constexpr size_t tile_rows = lanes == 16 ? 4 : 2;

  template <size_t rows, size_t vectors>
  PLAIT_INLINE static void step(Ints (&sums)[rows][vectors], const uint32_t* left, size_t word,
                                Panel right, Upcoming& upcoming) {
#pragma GCC unroll 2
    for (size_t half = 0; half < 2; ++half) {
      Nibbles nibbles[vectors];
#pragma GCC unroll 4
      for (size_t v = 0; v < vectors; ++v) nibbles[v] = Nibbles(right.load(0, v), half);
#pragma GCC unroll 1
      for (size_t line = 1; line < int4_group_lines; ++line, ++word) {
        upcoming.fetch();
        add_dots(
            sums, left + word, [&](size_t v) { return nibbles[v].bytes(right.load(line, v)); },
            [](Ints sum, Bits x, Bits w) { return dot_int8(sum, x, w); });
      }
    }
  }
};

void multiply(const Gemm& product, const NarrowMatrix& matrix, Window window, float* scratch) {
  Room& room = *reinterpret_cast<Room*>(scratch);
  Input inputs[most_left_rows];
  const Int8 kernel{inputs, matrix.column_scales, matrix.column_offsets};
  const bool is_int4 = matrix.storage == Storage::int4;
  fetch(panel_at(matrix, 0, window.left).words, min(matrix.lines, 16) * panel_columns);
  for_each_layer(product, window, 4, room, [&](const Layer& layer) {
    quantize_rows(product, layer, {matrix.row_scales, matrix.row_offsets, matrix.header.rotated},
                  room, inputs);
    const size_t runs = divide_up(layer.inner.count, run_rows);
    for (size_t i = 0; !has_int8_dot && is_int4 && i < layer.rows.count; ++i) {
      Int4BySums::add_sums(room.left + i * left_stride, runs);
    }
    const Range lines{line_of(matrix, layer.inner.first), line_of(matrix, runs * run_rows)};
    for_each_panel(window, [&](Range columns) {
      const Panel stored = panel_at(matrix, lines.first, columns.first);
      const Words next = words_after(matrix, lines, columns, window);
      fetch(matrix.column_scales + columns.first, panel_columns);
      fetch(matrix.column_offsets + columns.first, panel_columns);
      if (is_int4 && (!has_int8_dot || layer.rows.count <= 2 * Int4::tile_rows)) {
        using Kernel = std::conditional_t<has_int8_dot, Int4, Int4BySums>;
        return multiply_panel(Kernel{kernel}, layer, columns, stored, next);
      }
      multiply_panel(kernel, layer, columns,
                     as_int8(matrix, stored, runs, columns.count, room.panel), next);
    });
  });
}

// Rotates and scales the codes, or sums of codes, for the run of rows that starts at `first`.
void finish_run(const NarrowMatrix& matrix, Range rows, const float* codes, float scale,
                float offset, const float* addend, float* out) {
  Vec run[run_vectors];
  for (size_t v = 0; v < run_vectors; ++v) run[v] = load_or_zeros(codes, v * lanes, rows.count);
  if (is_rotated(matrix, rows.first)) rotate(run);
  for_each_vector(rows.count, [&](auto vector) __attribute__((always_inline)) {
    const FullVector whole{rows.first + vector.at};
    const Vec result = run[vector.at / lanes] * whole.load(matrix.row_scales) * scale +
                       whole.load(matrix.row_offsets) * offset;
    vector.store(out + rows.first, addend ? result + vector.load(addend + rows.first) : result);
  });
}

// Four neighbouring words are a square of bytes. These transpose each square, and give each square
// one word of the left side.
constexpr size_t across_square(size_t byte) { return byte / 16 * 16 + byte % 4 * 4 + byte / 4 % 4; }
constexpr size_t square_of(size_t lane) { return lane / 4; }

// A run of a matrix's rows, in each of the panels that a layer crosses.
struct RunAcross {
  Panel panels[4 * layer_words / panel_columns];
  size_t columns;
  size_t words_to_next;  // From a word to the same one of the next run, or 0 if that is not wanted.
};

// The dot products of some rows of the left side with four lines of a run, which is 16 of its rows.
// Lines beyond a panel's last are still within the array, and their results go unused.
template <size_t rows>
void dot_lines(const RunAcross& run, size_t first_line, const uint32_t* left, const Input* inputs,
               float (*results)[run_rows]) {
  using Bytes = uint8_t __attribute__((vector_size(4 * lanes)));
  using Four = int32_t __attribute__((vector_size(16)));
  Ints sums[rows][4] = {};
  for (size_t at = 0; at < run.columns; at += lanes) {
    const Panel panel = run.panels[at / panel_columns].from(first_line, at % panel_columns);
    Bits words[4];
#pragma GCC unroll 4
    for (size_t line = 0; line < 4; ++line) {
      __builtin_prefetch(panel.address(line, run.words_to_next), 0, 2);
      const auto bytes = Bytes(panel.load(line, 0));
      words[line] =
          Bits(shuffle<across_square>(bytes, bytes, std::make_index_sequence<4 * lanes>()));
    }
#pragma GCC unroll 6
    for (size_t i = 0; i < rows; ++i) {
      const Bits next = load_words(left + i * left_stride + at / 4);
      const Bits x = shuffle<square_of>(next, next, each_lane);
#pragma GCC unroll 4
      for (size_t line = 0; line < 4; ++line)
        sums[i][line] = dot_int8(sums[i][line], x, words[line]);
    }
  }
#pragma GCC unroll 6
  for (size_t i = 0; i < rows; ++i) {
#pragma GCC unroll 4
    for (size_t line = 0; line < 4; ++line) {
      Ints sum = sums[i][line];
      if constexpr (lanes > 8) sum += shuffle<partner<8 % lanes>>(sum, sum, each_lane);
      if constexpr (lanes > 4) sum += shuffle<partner<4 % lanes>>(sum, sum, each_lane);
      const Four totals = __builtin_shufflevector(sum, sum, 0, 1, 2, 3) + inputs[i].first_sum;
      const Quad floats = __builtin_convertvector(totals, Quad);
      __builtin_memcpy(results[i] + 4 * (first_line + line), &floats, sizeof floats);
    }
  }
}

// Does the layer's rows from `top` on, in the tallest tiles that fit. The rotation comes after the
// sums here.
template <size_t rows = (has_int8_dot && lanes != 8 ? 6 : 2)>
void dot_run(const NarrowMatrix& matrix, Range matrix_rows, RunAcross& run, const Layer& layer,
             const Input* inputs, size_t top) {
  for (; top + rows <= layer.rows.count; top += rows, run.words_to_next = 0) {
    float results[rows][run_rows];
    for (size_t line = 0; 4 * line < matrix_rows.count; line += 4) {
      dot_lines<rows>(run, line, layer.left + top * left_stride, inputs + top, results);
    }
    for (size_t i = top; i < top + rows; ++i) {
      finish_run(matrix, matrix_rows, results[i - top], inputs[i].step, inputs[i].along_offsets,
                 layer.addend[i], layer.out[i]);
    }
  }
  if constexpr (rows > 1) dot_run<rows / 2>(matrix, matrix_rows, run, layer, inputs, top);
}

void multiply_by_transpose(const Gemm& product, const NarrowMatrix& matrix, Window window,
                           float* scratch) {
  static_assert(panel_columns == run_rows);
  Room& room = *reinterpret_cast<Room*>(scratch);
  Input inputs[most_left_rows];
  const auto multiply_layer = [&](const Layer& layer, bool remainders) {
    quantize_rows(product, layer, {matrix.column_scales, matrix.column_offsets, false}, room,
                  inputs, remainders);
    for_each_panel(window, [&](Range rows) {
      RunAcross run;
      run.columns = layer.inner.count;
      run.words_to_next = matrix.storage == Storage::int8 ? run_words * panel_columns : 0;
      for (size_t at = 0; at < run.columns; at += panel_columns) {
        const Panel stored = panel_at(matrix, line_of(matrix, rows.first), layer.inner.first + at);
        run.panels[at / panel_columns] =
            as_int8(matrix, stored, 1, stored.stride, room.panel + at * run_words);
      }
      dot_run(matrix, rows, run, layer, inputs, 0);
    });
  };
  for_each_layer(product, window, 4, room, [&](Layer layer) {
    multiply_layer(layer, false);
    // The gradient of a vocabulary's scores is a few spikes and a long tail. Eight bits would round
    // the whole tail to zero, so a long row gets eight more.
    if (product.right.inner <= 4 * layer_words) return;
    layer.addend = layer.out;
    multiply_layer(layer, true);
  });
}

void decode_column(const NarrowMatrix& matrix, size_t column, float* to) {
  UnpackedRun unpacked;
  for (size_t first = 0; first < matrix.rows; first += run_rows) {
    const size_t count = min(run_rows, matrix.rows - first), lane = column % lanes;
    const Panel run = as_int8(matrix, panel_at(matrix, line_of(matrix, first), column - lane), 1,
                              lanes, unpacked.words);
    uint8_t bytes[run_rows] = {};
    for (size_t k = 0; k < count; k += 4) {
      __builtin_memcpy(bytes + k, run.address(k / 4, lane), sizeof(uint32_t));
    }
    float codes[run_rows];
    for (size_t k = 0; k < run_rows; ++k) codes[k] = float(bytes[k] - 128);
    finish_run(matrix, {first, count}, codes, matrix.column_scales[column],
               matrix.column_offsets[column], nullptr, to);
  }
}

// It is a product of the row's run with one row of the Hadamard matrix, or else of the identity.
void decode_row(const NarrowMatrix& matrix, size_t row, float* to) {
  const size_t place = row % run_rows;
  const bool rotated = is_rotated(matrix, row);
  const Range lines = rotated ? Range{0, run_words} : Range{place / 4, 1};
  uint32_t factors[run_words];
  int32_t first_sum = 0;
  for (size_t k = 0; k < run_rows; ++k) {
    const int factor = rotated ? 1 - 2 * __builtin_parityl(k & place) : k == place;
    reinterpret_cast<uint8_t*>(factors)[k] = uint8_t(factor);
    first_sum -= excess_of_weights * factor;
  }
  UnpackedRun unpacked;
  for_each_vector(matrix.columns, [&](auto vector) __attribute__((always_inline)) {
    const Panel run = as_int8(matrix, panel_at(matrix, line_of(matrix, row), vector.at), 1, lanes,
                              unpacked.words);
    Ints sums = first_sum - Ints{};
    for (size_t line = lines.first; line < lines.first + lines.count; ++line) {
      sums = dot_int8(sums, splat_word(factors[line]), run.load(line, 0));
    }
    const FullVector whole{vector.at};
    vector.store(to, __builtin_convertvector(sums, Vec) * matrix.row_scales[row] *
                             whole.load(matrix.column_scales) +
                         matrix.row_offsets[row] * whole.load(matrix.column_offsets));
  });
}

}  // namespace

extern constinit const NarrowKernels PLAIT_TABLE = {
    PLAIT_NAME, encode, decode_row, decode_column, multiply, multiply_by_transpose, nullptr};

}  // namespace plait

// The formats that hold weights in fewer than 32 bits, and how a matrix lies in memory in them.
#pragma once

#include <string_view>

#include "backend/commands.h"

namespace plait {

// Each column of a matrix is cut into groups of rows, and each group takes some 32-bit words.
struct WeightFormat {
  const char* name;
  size_t group_rows, group_words;
  bool is_integer;
};

// In the order of `Storage`.
//
// An int8 byte is a code plus 128. An int4 group stands for 64 such bytes, and each half of it has
// a step and a base: byte = nibble * step + base. The first word holds the step and the base of the
// first half, and then those of the second. The other eight hold the first half in their low
// nibbles, and the second half in their high ones.
inline constexpr WeightFormat weight_formats[] = {
    {"float32", 1, 1, false},
    {"bfloat16", 2, 1, false},
    {"int8", 4, 1, true},
    {"int4", 64, 9, true},
};

static constexpr const WeightFormat& format_of(Storage storage) {
  return weight_formats[size_t(storage)];
}

// Throws if there is no such narrow format.
Storage find_narrow_format(std::string_view name);

// A view of a narrow array, as the right side of the product that reads it fastest.
//
// The words lie in panels of 64 columns, line by line, and a line has one word of each column. So a
// product reads one stream from end to end. The last panel is padded only to whole cache lines.
//
// In an integer format, element (i, j) stands for
//
//   rotated_codes(i, j) * row_scales[i] * column_scales[j] + row_offsets[i] * column_offsets[j].
//
// Rotating multiplies each whole run of 64 codes down a column by the Hadamard matrix. It spreads
// an outlier, of the weights or of a product's input, evenly over its run.
struct NarrowMatrix {
  static constexpr size_t panel_columns = 64, cache_line_words = 16, run_rows = 64;

  struct Header {
    bool transposed;  // The array is the transpose of this matrix, as a table is.
    bool rotated;
  };

  // Of an array of this shape, whichever way round it lies.
  static size_t bytes(Storage storage, size_t array_rows, size_t array_columns);
  // Starts an array, whose vectors are zeros and whose words are garbage.
  static NarrowMatrix start(void* array, Storage storage, size_t array_rows, size_t array_columns,
                            Header header);
  static NarrowMatrix of(const void* array, Storage storage, size_t array_rows,
                         size_t array_columns);

  // Where a column starts, and the distance between its words.
  struct Column {
    uint32_t* words;
    size_t stride;
  };
  [[gnu::always_inline]] Column column(size_t index) const {
    const size_t first = index / panel_columns * panel_columns, rest = columns - first;
    const size_t padded = (rest + cache_line_words - 1) / cache_line_words * cache_line_words;
    return {words + first * lines + (index - first), rest < panel_columns ? padded : panel_columns};
  }

  Storage storage;
  Header header;
  size_t rows, columns;
  size_t lines;
  uint32_t* words;
  // These are padded with zeros to whole runs.
  float *row_scales, *row_offsets, *column_scales, *column_offsets;
};

}  // namespace plait

// How a matrix lies in memory when its storage is int8. Element (i, j) stands for
// code(i, j) * row_scales[i] * column_scales[j].
#pragma once

#include <cstddef>
#include <cstdint>

namespace plait {

// A view of one block of memory, in the order that the product kernels read it. The codes lie in
// panels of 16 columns. A panel has a 32-bit word for each column of each four rows.
class Int8Matrix {
 public:
  static constexpr size_t panel_columns = 16;
  static constexpr size_t rows_per_word = 4;
  // The rows are padded with zeros to whole groups. See `sums_fit_16_bits`.
  static constexpr size_t group_rows = 16;
  // A product quantizes its input anew for each block of this many rows.
  static constexpr size_t block_rows = 2048;
  // An input's codes have seven bits, so that two products never overflow 16 bits.
  static constexpr int largest_input_code = 127;

  static size_t bytes(size_t rows, size_t columns);
  Int8Matrix(const void* storage, size_t rows, size_t columns);

  // Both write the whole storage, which must be in the host's memory. `codes` is row-major.
  void fill(const int8_t* codes, const float* row_scales, const float* column_scales);
  void fill_with_transpose_of(const Int8Matrix& other);

  int8_t& code(size_t row, size_t column) const {
    uint32_t* word = words + column / panel_columns * panel_words +
                     row / rows_per_word * panel_columns + column % panel_columns;
    return reinterpret_cast<int8_t*>(word)[row % rows_per_word];
  }

  size_t rows, columns, padded_columns;
  size_t panel_words;
  uint32_t* words;
  float* column_scales;
  int32_t* column_sums;  // Of the codes: `padded_columns` of them for each block of rows.
  float* row_scales;
  // Whether the eight products that meet in one half of a word, over any group of rows, always sum
  // to a 16-bit number. Processors that lack dot product instructions then widen less often.
  bool* sums_fit_16_bits;

 private:
  void fill_codes(auto code_at);
};

}  // namespace plait

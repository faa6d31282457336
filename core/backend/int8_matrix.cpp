#include "backend/int8_matrix.h"

#include <algorithm>
#include <cstring>

namespace plait {
namespace {

size_t padded_to(size_t unit, size_t count) { return (count + unit - 1) / unit * unit; }

size_t row_blocks(size_t rows) {
  return padded_to(Int8Matrix::block_rows, rows) / Int8Matrix::block_rows;
}

}  // namespace

size_t Int8Matrix::bytes(size_t rows, size_t columns) {
  const size_t width = padded_to(panel_columns, columns);
  return padded_to(group_rows, rows) * width +
         sizeof(float) * (width + row_blocks(rows) * width + rows) + sizeof(bool);
}

Int8Matrix::Int8Matrix(const void* storage, size_t rows, size_t columns)
    : rows(rows),
      columns(columns),
      padded_columns(padded_to(panel_columns, columns)),
      panel_words(padded_to(group_rows, rows) / rows_per_word * panel_columns),
      words(static_cast<uint32_t*>(const_cast<void*>(storage))),
      column_scales(reinterpret_cast<float*>(words + padded_columns / panel_columns * panel_words)),
      column_sums(reinterpret_cast<int32_t*>(column_scales + padded_columns)),
      row_scales(reinterpret_cast<float*>(column_sums + row_blocks(rows) * padded_columns)),
      sums_fit_16_bits(reinterpret_cast<bool*>(row_scales + rows)) {}

void Int8Matrix::fill_codes(auto code_at) {
  std::memset(words, 0, bytes(rows, columns));
  int largest_sum = 0;
  for (size_t top = 0; top < rows; top += group_rows) {
    for (size_t column = 0; column < columns; ++column) {
      int positive[2] = {}, negative[2] = {};  // For each half of a word.
      for (size_t row = top; row < std::min(rows, top + group_rows); ++row) {
        const int value = code(row, column) = code_at(row, column);
        positive[row / 2 % 2] += std::max(value, 0);
        negative[row / 2 % 2] += std::max(-value, 0);
      }
      column_sums[top / block_rows * padded_columns + column] +=
          positive[0] + positive[1] - negative[0] - negative[1];
      largest_sum = std::max({largest_sum, positive[0], positive[1], negative[0], negative[1]});
    }
  }
  *sums_fit_16_bits = largest_sum * largest_input_code <= INT16_MAX;
}

void Int8Matrix::fill(const int8_t* codes, const float* of_rows, const float* of_columns) {
  fill_codes([&](size_t row, size_t column) { return codes[row * columns + column]; });
  std::copy_n(of_rows, rows, row_scales);
  std::copy_n(of_columns, columns, column_scales);
}

void Int8Matrix::fill_with_transpose_of(const Int8Matrix& other) {
  fill_codes([&](size_t row, size_t column) { return other.code(column, row); });
  std::copy_n(other.column_scales, rows, row_scales);
  std::copy_n(other.row_scales, columns, column_scales);
}

}  // namespace plait

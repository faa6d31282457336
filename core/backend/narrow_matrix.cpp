#include "backend/narrow_matrix.h"

#include <cstring>

#include "base/error.h"

namespace plait {
namespace {

constexpr size_t header_words = Pool::alignment / sizeof(uint32_t);

size_t units_in(size_t count, size_t unit) { return (count + unit - 1) / unit; }

// The lengths of a matrix's parts, in words.
struct PartLengths {
  PartLengths(const WeightFormat& format, size_t rows, size_t columns) {
    constexpr size_t width = NarrowMatrix::cache_line_words, run = NarrowMatrix::run_rows;
    lines = units_in(rows, format.group_rows) * format.group_words;
    panels = lines * units_in(columns, width) * width;
    row_vector = format.is_integer ? units_in(rows, run) * run : 0;
    column_vector = format.is_integer ? units_in(columns, run) * run : 0;
  }
  size_t total() const { return header_words + panels + 2 * (row_vector + column_vector); }

  size_t lines, panels, row_vector, column_vector;
};

}  // namespace

Storage find_narrow_format(std::string_view name) {
  for (size_t at = 1; at < std::size(weight_formats); ++at) {
    if (name == weight_formats[at].name) return Storage(at);
  }
  fail(Fault::value, "expected a narrow format of weights, got ", name);
}

size_t NarrowMatrix::bytes(Storage storage, size_t array_rows, size_t array_columns) {
  const WeightFormat& format = format_of(storage);
  return sizeof(uint32_t) * std::max(PartLengths(format, array_rows, array_columns).total(),
                                     PartLengths(format, array_columns, array_rows).total());
}

NarrowMatrix NarrowMatrix::start(void* array, Storage storage, size_t array_rows,
                                 size_t array_columns, Header header) {
  std::memcpy(array, &header, sizeof header);
  const NarrowMatrix matrix = of(array, storage, array_rows, array_columns);
  const PartLengths lengths(format_of(storage), matrix.rows, matrix.columns);
  // Kernels read the columns that pad the last panel too.
  const size_t whole_panels = matrix.columns / panel_columns * panel_columns * matrix.lines;
  std::fill(matrix.words + whole_panels, matrix.words + lengths.panels, 0);
  std::fill_n(matrix.row_scales, 2 * (lengths.row_vector + lengths.column_vector), 0);
  return matrix;
}

NarrowMatrix NarrowMatrix::of(const void* array, Storage storage, size_t array_rows,
                              size_t array_columns) {
  NarrowMatrix matrix{storage, {}, array_rows, array_columns};
  std::memcpy(&matrix.header, array, sizeof(Header));
  if (matrix.header.transposed) std::swap(matrix.rows, matrix.columns);
  const PartLengths lengths(format_of(storage), matrix.rows, matrix.columns);
  matrix.lines = lengths.lines;
  matrix.words = static_cast<uint32_t*>(const_cast<void*>(array)) + header_words;
  matrix.row_scales = reinterpret_cast<float*>(matrix.words + lengths.panels);
  matrix.row_offsets = matrix.row_scales + lengths.row_vector;
  matrix.column_scales = matrix.row_offsets + lengths.row_vector;
  matrix.column_offsets = matrix.column_scales + lengths.column_vector;
  return matrix;
}

}  // namespace plait

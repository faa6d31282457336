// The loops that run per element. Their one source, `compiled.cpp`, is built once for each
// instruction set, and `kernels()` is the table that suits this processor.
//
// They take plain pointers and call no inline function from outside this folder: the linker keeps
// one copy of such a function, and might keep the one that needs AVX-512.
#pragma once

#include "backend/commands.h"

namespace plait {

// Some of the blocks of a Map command.
struct MapTask {
  const Instruction* code;
  size_t code_length;
  const uint16_t* output_registers;
  size_t inputs, outputs;
  uint32_t wanted;
  const DType* dtypes;
  const Map::Block* blocks;
  size_t block_count;
  const Map::Argument* arguments;
};

[[noreturn]] void refuse_integer_operands();

// One group of a Product command.
struct Gemm {
  const float* const* left;
  bool left_transposed;  // If so, `left` lists the columns.
  size_t rows;
  Matrix right;
  float* const* out;
  const float* const* addend;
  bool sums_in_any_order = false;
};

// The part of a product's result that one thread computes. `left` is a multiple of the panel.
struct Window {
  size_t top, bottom, left, right;
};

// The cases where a matrix is read as it lies, because too few rows share the cost of packing.
static constexpr bool scales_a_row(const Matrix& right) {
  return right.inner == 1 && right.layout != Matrix::packed &&
         (right.layout != Matrix::transposed || right.stride == 1);
}
inline constexpr size_t few_rows_for_dots = 12, most_rows_for_dots = 24;
// Dot products sum in an order of their own, so only the matrix's shape may choose them.
static constexpr bool multiplies_by_dots(const Gemm& product) {
  const Matrix& right = product.right;
  // The longer a sum is, the less it matters that its lanes must be added up in the end.
  const bool has_few_rows = product.rows <= few_rows_for_dots ||
                            (product.rows <= most_rows_for_dots && 8 * product.rows <= right.inner);
  const bool suits = product.sums_in_any_order ? has_few_rows : right.inner >= 128;
  return right.layout == Matrix::transposed && (suits || right.columns < 4);
}
static constexpr bool multiplies_in_place(const Matrix& right, size_t rows) {
  // Rows that lie a multiple of a kilobyte apart would compete for a few places in the cache.
  const bool spreads = right.stride % 256 != 0;
  return right.layout == Matrix::plain && (rows <= 6 || (rows <= 36 && spreads));
}

// The vectors that `sum_rows` adds: at the addresses listed, or else evenly spaced from `first`.
struct Rows {
  const float* const* listed;
  const float* first;
  int64_t stride;
  size_t count;
  size_t skipped = 0;  // Elements at the start of each that take no part.
};

// How much working memory a kernel may use.
inline constexpr size_t scratch_floats = 290 << 10;

struct UpdateKernels {
  void (*apply)(const Coefficients&, const Update::Run&);
  // For a window of the matrix that the run is the whole of.
  void (*apply_from_factors)(const Coefficients&, const Update::Run&, const OuterProducts&, Window,
                             float* scratch);
};

struct Kernels {
  const char* instruction_set;

  // Gives false if a float did not fit the int64 that it was stored in.
  bool (*map)(const MapTask& task, float* scratch);

  void (*map_integers)(const MapTask& task, float* scratch);

  // Only for the rows that each cell has from `first_row` up to `end_row`.
  void (*lstm_cells)(const LstmCells::Cell* cells, size_t count, bool backward, size_t first_row,
                     size_t end_row);

  void (*copy_or_add)(const float* x, Destination to, size_t count);
  // Writes element (i, j) of `from` to element (j, i) of `to`.
  void (*transpose)(const float* from, int64_t from_stride, Destination to, int64_t to_stride,
                    size_t rows, size_t columns);
  double (*sum)(const float* x, size_t count);
  double (*sum_squares)(const float* x, size_t count);
  void (*sum_rows)(Rows rows, size_t width, Destination total);
  void (*sums)(const Sum::Item* items, size_t count, const float* const* terms);

  // These three take float32 alone.
  void (*copy)(const Copy::Block* blocks, size_t count);
  void (*reduce)(Reduce::Kind kind, const Reduce::Item& item);
  // It needs `room` for two floats for each result of an outer group.
  void (*best_by_segment)(const Reduce::Item& item, size_t segments, float* room);
  void (*scan)(DType dtype, bool reverse, const Scan::Item& item);
  // Where the first element is that is NaN, or larger (or else smaller) than `bound`, or `count`.
  size_t (*first_beyond)(const float* x, size_t count, float bound, bool larger);

  size_t panel_width;
  void (*pack)(const Matrix& matrix, float* packed);
  void (*multiply)(const Gemm& product, Window window, float* scratch);

  void (*normalize)(Normalize::Kind kind, bool backward, const Normalize::Item& item,
                    size_t first_row, size_t end_row);

  // What the `random` opcode gives at the first `count` positions.
  void (*uniform)(uint64_t key, float* y, size_t count);

  // In the order of `update_rules`.
  const UpdateKernels* update;
};

const Kernels& kernels();

}  // namespace plait

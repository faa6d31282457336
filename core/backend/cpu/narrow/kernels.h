// The kernels of the narrow formats. Like those for float32, each of `bfloat16.cpp` and
// `integers.cpp` is built once for each instruction set, and calls no inline function from outside.
#pragma once

#include "backend/cpu/kernels/kernels.h"
#include "backend/narrow_matrix.h"

namespace plait {

// The floats of working memory that `encode` needs for each row of a matrix.
inline constexpr size_t encoding_floats_per_row = 3 * NarrowMatrix::cache_line_words;

struct NarrowKernels {
  const char* instruction_set;
  // Fills the matrix, and gives the number of weights that are too small for its codes to show.
  size_t (*encode)(const Matrix& from, const NarrowMatrix& to, float* room);
  void (*decode_row)(const NarrowMatrix& matrix, size_t row, float* to);
  void (*decode_column)(const NarrowMatrix& matrix, size_t column, float* to);
  // Both round the left side too, each row on its own. The matrix stands in for `product.right`.
  void (*multiply)(const Gemm& product, const NarrowMatrix& right, Window window, float* scratch);
  void (*multiply_by_transpose)(const Gemm& product, const NarrowMatrix& transpose, Window window,
                                float* scratch);
  // Only for bfloat16: rounds the floats of `product.right` as it goes.
  void (*multiply_floats)(const Gemm& product, Window window, float* scratch);
};

const NarrowKernels& narrow_kernels(Storage storage);

}  // namespace plait

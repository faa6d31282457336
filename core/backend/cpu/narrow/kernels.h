// Products in bfloat16 and in int8. Like the float32 kernels, each of `bfloat16.cpp` and `int8.cpp`
// is built once for each instruction set, and calls no inline function from outside.
#pragma once

#include "backend/cpu/kernels/kernels.h"
#include "backend/int8_matrix.h"

namespace plait {

// A packed bfloat16 matrix lies in panels as an Int8Matrix does, with two rows in each word.
static constexpr size_t bfloat16_panel_words(size_t rows) {
  return (rows + 1) / 2 * Int8Matrix::panel_columns;
}

struct Bfloat16Kernels {
  const char* instruction_set;
  void (*pack)(const Matrix& matrix, uint32_t* packed);
  // Rounds both sides, and sums in float32. `packed` is null, or the right side from `pack`.
  void (*multiply)(const Gemm& product, const uint32_t* packed, Window window, float* scratch);
};

struct Int8Kernels {
  const char* instruction_set;
  void (*decode_row)(const Int8Matrix& matrix, size_t row, float* to);
  // Quantizes each row of the left side, and sums in int32. `right` stands in for `product.right`.
  void (*multiply)(const Gemm& product, const Int8Matrix& right, Window window, float* scratch);
};

const Bfloat16Kernels& bfloat16_kernels();
const Int8Kernels& int8_kernels();

}  // namespace plait

// The loops that run per element. Their one source, `compiled.cpp`, is built once for each
// instruction set, and `kernels()` is the table that suits this processor.
#pragma once

#include <cstddef>
#include <cstdint>

namespace plait {

// Where a gradient goes. A fresh sink holds garbage and is overwritten; any other is added to.
struct Sink {
  float* data = nullptr;
  bool fresh = false;
};

// One side of a binary operation: consecutive values, or one value repeated.
struct Run {
  const float* data;
  bool repeated;
};

struct UnaryKernel {
  const char* name;
  void (*forward)(const float* x, float* y, size_t count);
  // Null where the gradient is zero everywhere.
  void (*backward)(const float* x, const float* y, const float* dy, Sink dx, size_t count);
};

struct BinaryKernel {
  const char* name;
  void (*forward)(Run a, Run b, float* y, size_t count);
  // By side. The sink of a repeated side is one number.
  void (*backward[2])(Run a, Run b, const float* dy, Sink side, size_t count);
};

// The right side of a product, of `inner` rows and `columns` columns.
struct Matrix {
  enum Layout { plain, transposed, packed, scattered };

  Layout layout;
  size_t inner;
  size_t columns;
  const float* data;
  const float* const* rows;  // Instead of `data`, when scattered.
};

// out[i] = addend[i] + left[i] * right, row by row in order, so rows of `out` may coincide.
struct Product {
  const float* const* left;
  bool left_transposed;  // If so, `left` lists the columns.
  size_t rows;
  Matrix right;
  float* const* out;
  const float* const* addend;  // An entry may be null.
};

// The part of a product's result that one thread computes. `left` is a multiple of the panel.
struct Window {
  size_t top, bottom, left, right;
};

// The two cases where a matrix is read as it lies, because too few rows share the cost of packing.
static constexpr bool multiplies_by_dots(const Matrix& right, size_t rows) {
  return right.layout == Matrix::transposed && (rows <= 12 || right.columns < 4);
}
static constexpr bool multiplies_in_place(const Matrix& right, size_t rows) {
  return right.layout == Matrix::plain && (rows <= 6 || (rows <= 36 && right.columns < 256));
}

inline constexpr size_t product_scratch_floats = 290 << 10;

// What the update rules are made of; each reads the ones that it needs.
struct Coefficients {
  float scale = 1;  // Of the gradient: clipping, averaging.
  float l2 = 0;     // Adds this much of the weight to the gradient.
  float keep = 1;   // Of the weight: decoupled decay.
  float rate = 0;
  float gain = 1;  // Of the gradient, as it enters a velocity.
  float beta1 = 0;
  float beta2 = 0;
  float eps_inside = 0;  // Inside the square root.
  float eps_outside = 0;
};

struct UpdateRun {
  const float* weights;
  float* updated;
  const float* gradient;  // Null means zero.
  float* state[3];
  size_t count;
};

struct UpdateKernel {
  const char* name;
  size_t states;
  void (*apply)(const Coefficients&, const UpdateRun&);
};

// The lists of named kernels each end with a null name.
struct Kernels {
  const char* instruction_set;
  const UnaryKernel* unary;
  const BinaryKernel* binary;
  const UpdateKernel* updates;

  void (*pour)(const float* x, Sink sink, size_t count);
  double (*sum)(const float* x, size_t count);
  double (*sum_squares)(const float* x, size_t count);

  size_t panel_width;
  void (*pack)(const Matrix& matrix, float* packed);
  void (*multiply)(const Product& product, Window window, float* scratch);

  float (*logsumexp)(const float* x, size_t count);
  void (*softmax)(const float* x, float* y, size_t count);
  void (*log_softmax)(const float* x, float* y, size_t count);
  void (*softmax_backward)(const float* y, const float* dy, Sink dx, size_t count);
  // Pours scale * exp(x - shift), which is the gradient of a logsumexp.
  void (*pour_exp)(const float* x, float shift, float scale, Sink sink, size_t count);

  // `kept` is 5 * width floats that forward leaves for backward.
  void (*lstm)(const float* gates, const float* cell, float forget_bias, float* new_state,
               float* new_cell, float* kept, size_t width);
  void (*lstm_backward)(const float* kept, const float* cell, const float* d_new_state,
                        const float* d_new_cell, Sink d_gates, Sink d_cell, size_t width);
  // `new_cell` comes in holding what the children's cells contribute.
  void (*tree)(const float* gates, float* new_state, float* new_cell, size_t width);
  // Also writes the whole gradient of the new cell, for `forget_backward` to pass on.
  void (*tree_backward)(const float* gates, const float* new_cell, const float* d_new_state,
                        const float* d_new_cell, Sink d_gates, float* d_whole, size_t width);
  // Pours sigmoid(gate) * cell.
  void (*forget)(const float* gate, const float* cell, Sink kept, size_t count);
  void (*forget_backward)(const float* gate, const float* cell, const float* d_kept, Sink d_gate,
                          Sink d_cell, size_t count);
  void (*gru)(const float* from_input, const float* from_state, const float* state,
              float* new_state, size_t width);
  void (*gru_backward)(const float* from_input, const float* from_state, const float* state,
                       const float* d_new_state, Sink d_from_input, Sink d_from_state, Sink d_state,
                       size_t width);

  void (*uniform)(uint64_t key, float* y, size_t count);
  void (*dropout)(uint64_t key, float rate, const float* x, Sink y, size_t count);
};

const Kernels& kernels();

}  // namespace plait

// The LSTM's cell, written out. It takes half the time that interpreting its expression does.
#pragma once

#include "backend/cpu/kernels/prefetcher.h"
#include "backend/cpu/kernels/transcendental.h"

namespace plait {
namespace {

PLAIT_INLINE Vec old_cell(const LstmCells::Row& row, auto vector) {
  return row.cell_repeated ? splat(*row.cell) : vector.load(row.cell);
}

// It saves the four gates after their activations, and then the tanh of the new cell.
PLAIT_INLINE void lstm_forward(const LstmCells::Row row) {
  const size_t width = row.width;
  const float *gates = row.gates, forget_bias = *row.forget_bias;
  float* saved = row.saved;
  // Two short loops, whose iterations overlap, beat one long chain of dependent steps.
  cover_with_vectors(width, [=](auto vector) __attribute__((always_inline)) {
    const Vec input = sigmoid(vector.load(gates));
    const Vec forget = sigmoid(vector.load(gates + width) + forget_bias);
    const Vec candidate = tanh(vector.load(gates + 3 * width));
    vector.store(row.new_cell, forget * old_cell(row, vector) + input * candidate);
    vector.store(saved, input);
    vector.store(saved + width, forget);
    vector.store(saved + 3 * width, candidate);
  });
  cover_with_vectors(width, [=](auto vector) __attribute__((always_inline)) {
    const Vec output = sigmoid(vector.load(gates + 2 * width));
    const Vec squashed = tanh(vector.load(row.new_cell));
    vector.store(saved + 2 * width, output);
    vector.store(saved + 4 * width, squashed);
    vector.store(row.new_state, output * squashed);
  });
}

PLAIT_INLINE void lstm_backward(const LstmCells::Row row) {
  const size_t width = row.width;
  const float* saved = row.saved;
  const auto gate = [=](size_t k) {
    return Destination{row.d_gates.data + k * width, row.d_gates.overwrite};
  };
  for_each_vector(width, [=](auto vector) {
    const Vec input = vector.load(saved), forget = vector.load(saved + width);
    const Vec output = vector.load(saved + 2 * width), candidate = vector.load(saved + 3 * width);
    const Vec squashed = vector.load(saved + 4 * width), dh = vector.load(row.d_new_state);
    const Vec dc = vector.load(row.d_new_cell) + dh * output * (1 - squashed * squashed);
    if (row.d_gates.data) {
      const Vec old = old_cell(row, vector);
      store_or_add(gate(0), vector, dc * candidate * input * (1 - input));
      store_or_add(gate(1), vector, dc * old * forget * (1 - forget));
      store_or_add(gate(2), vector, dh * squashed * output * (1 - output));
      store_or_add(gate(3), vector, dc * input * (1 - candidate * candidate));
    }
    if (row.d_cell.data) store_or_add(row.d_cell, vector, dc * forget);
  });
}

PLAIT_INTERLEAVED void lstm_cells(const LstmCells::Row* rows, size_t count, bool backward) {
  // Each row lies apart from the last, where the processor would not think of looking.
  const auto fetch = [](const float* from, size_t count) {
    for (size_t k = 0; k < count; k += line_floats) __builtin_prefetch(from + k);
  };
  for (size_t at = 0; at < count; ++at) {
    if (at + 2 < count) {
      const LstmCells::Row& soon = rows[at + 2];
      fetch(soon.saved, min(LstmCells::saved_per_element * soon.width, 512));
      fetch(backward ? soon.cell : soon.new_state, min((backward ? 1 : 2) * soon.width, 256));
    }
    backward ? lstm_backward(rows[at]) : lstm_forward(rows[at]);
  }
}

}  // namespace
}  // namespace plait

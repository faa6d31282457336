// The LSTM's cell, written out. It takes half the time that interpreting its expression does.
#pragma once

#include "backend/cpu/kernels/transcendental.h"

namespace plait {
namespace {

// One row of a cell, which starts at element `at`. Forward saves the four gates after their
// activations, and then the tanh of the new cell.
struct LstmRow {
  PLAIT_INLINE LstmRow(const LstmCells::Cell& cell, size_t at)
      : width(cell.width),
        is_repeated(cell.old_repeated),
        old(cell.old + (is_repeated ? 0 : at)),
        saved(cell.saved + LstmCells::saved_per_element * at) {}

  PLAIT_INLINE Vec old_cell(auto vector) const {
    return is_repeated ? splat(*old) : vector.load(old);
  }

  size_t width;
  bool is_repeated;
  const float* old;
  float* saved;
};

PLAIT_INLINE void lstm_forward(const LstmCells::Cell& cell, size_t at) {
  const LstmRow row(cell, at);
  const size_t width = row.width;
  const float *gates = cell.gates + 4 * at, forget_bias = *cell.forget_bias;
  float *saved = row.saved, *new_state = cell.state + at, *new_cell = cell.cell + at;
  // Two short loops, whose iterations overlap, beat one long chain of dependent steps.
  cover_with_vectors(width, [=](auto vector) __attribute__((always_inline)) {
    const Vec input = sigmoid(vector.load(gates));
    const Vec forget = sigmoid(vector.load(gates + width) + forget_bias);
    const Vec candidate = tanh(vector.load(gates + 3 * width));
    vector.store(new_cell, forget * row.old_cell(vector) + input * candidate);
    vector.store(saved, input);
    vector.store(saved + width, forget);
    vector.store(saved + 3 * width, candidate);
  });
  cover_with_vectors(width, [=](auto vector) __attribute__((always_inline)) {
    const Vec output = sigmoid(vector.load(gates + 2 * width));
    const Vec squashed = tanh(vector.load(new_cell));
    vector.store(saved + 2 * width, output);
    vector.store(saved + 4 * width, squashed);
    vector.store(new_state, output * squashed);
  });
}

PLAIT_INLINE void lstm_backward(const LstmCells::Cell& cell, size_t at) {
  const LstmRow row(cell, at);
  const size_t width = row.width;
  const float *saved = row.saved, *d_state = cell.d_state + at, *d_cell = cell.d_cell + at;
  const bool to_gates = cell.d_gates.data, to_old = cell.d_old.data;
  const Destination d_old{to_old ? cell.d_old.data + at : nullptr, cell.d_old.overwrite};
  const auto gate = [=, d_gates = cell.d_gates](size_t k) {
    return Destination{d_gates.data + 4 * at + k * width, d_gates.overwrite};
  };
  for_each_vector(width, [=](auto vector) {
    const Vec input = vector.load(saved), forget = vector.load(saved + width);
    const Vec output = vector.load(saved + 2 * width), candidate = vector.load(saved + 3 * width);
    const Vec squashed = vector.load(saved + 4 * width), dh = vector.load(d_state);
    const Vec dc = vector.load(d_cell) + dh * output * (1 - squashed * squashed);
    if (to_gates) {
      const Vec old = row.old_cell(vector);
      store_or_add(gate(0), vector, dc * candidate * input * (1 - input));
      store_or_add(gate(1), vector, dc * old * forget * (1 - forget));
      store_or_add(gate(2), vector, dh * squashed * output * (1 - output));
      store_or_add(gate(3), vector, dc * input * (1 - candidate * candidate));
    }
    if (to_old) store_or_add(d_old, vector, dc * forget);
  });
}

PLAIT_INTERLEAVED void lstm_cells(const LstmCells::Cell* cells, size_t count, bool backward,
                                  size_t first_row, size_t end_row) {
  for (size_t at = 0; at < count; ++at) {
    // Each cell lies apart from the last, where the processor would not think of looking.
    if (at + 2 < count) {
      const LstmCells::Cell& soon = cells[at + 2];
      fetch(soon.saved, min(LstmCells::saved_per_element * soon.size, 512));
      fetch(backward ? soon.old : soon.state, min((backward ? 1 : 2) * soon.size, 256));
    }
    const LstmCells::Cell& cell = cells[at];
    const size_t end = min(cell.size, end_row * cell.width);
    for (size_t first = first_row * cell.width; first < end; first += cell.width) {
      backward ? lstm_backward(cell, first) : lstm_forward(cell, first);
    }
  }
}

}  // namespace
}  // namespace plait

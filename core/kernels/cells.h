// The elementwise halves of the recurrent cells.
#pragma once

#include "kernels/exponential.h"

namespace plait {
namespace {

// Gates lie in the order input, forget, output, candidate. `kept` gets the same after their
// activations, and then the squashed cell. A null `cell` is all zeros.
void lstm(const float* gates, const float* cell, float forget_bias, float* new_state,
          float* new_cell, float* kept, size_t width) {
  // Two short loops, whose iterations overlap, beat one long chain of dependent steps.
  sweep(width, [=](auto span) {
    span.store(kept, sigmoid(span.load(gates)));
    span.store(kept + width, sigmoid(span.load(gates + width) + forget_bias));
    span.store(kept + 2 * width, sigmoid(span.load(gates + 2 * width)));
    span.store(kept + 3 * width, tanh(span.load(gates + 3 * width)));
  });
  sweep(width, [=](auto span) {
    const Vec old = cell ? span.load(kept + width) * span.load(cell) : Vec{};
    const Vec next = old + span.load(kept) * span.load(kept + 3 * width), squashed = tanh(next);
    span.store(new_cell, next);
    span.store(kept + 4 * width, squashed);
    span.store(new_state, span.load(kept + 2 * width) * squashed);
  });
}

void lstm_backward(const float* kept, const float* cell, const float* d_new_state,
                   const float* d_new_cell, Sink d_gates, Sink d_cell, size_t width) {
  sweep(width, [=](auto span) {
    const Vec input = span.load(kept), forget = span.load(kept + width);
    const Vec output = span.load(kept + 2 * width), candidate = span.load(kept + 3 * width);
    const Vec squashed = span.load(kept + 4 * width), dh = span.load(d_new_state);
    const Vec dc = span.load(d_new_cell) + dh * output * (1 - squashed * squashed);
    if (d_gates.data) {
      const Vec old_cell = cell ? span.load(cell) : Vec{};
      pour_into(d_gates, span, dc * candidate * input * (1 - input));
      pour_into(d_gates + width, span, dc * old_cell * forget * (1 - forget));
      pour_into(d_gates + 2 * width, span, dh * squashed * output * (1 - output));
      pour_into(d_gates + 3 * width, span, dc * input * (1 - candidate * candidate));
    }
    if (d_cell.data) pour_into(d_cell, span, dc * forget);
  });
}

// Gates lie in the order input, output, candidate.
void tree(const float* gates, float* new_state, float* new_cell, size_t width) {
  sweep(width, [=](auto span) {
    const Vec cell =
        span.load(new_cell) + sigmoid(span.load(gates)) * tanh(span.load(gates + 2 * width));
    span.store(new_cell, cell);
    span.store(new_state, sigmoid(span.load(gates + width)) * tanh(cell));
  });
}

void tree_backward(const float* gates, const float* new_cell, const float* d_new_state,
                   const float* d_new_cell, Sink d_gates, float* d_whole, size_t width) {
  sweep(width, [=](auto span) {
    const Vec input = sigmoid(span.load(gates)), output = sigmoid(span.load(gates + width));
    const Vec candidate = tanh(span.load(gates + 2 * width)), squashed = tanh(span.load(new_cell));
    const Vec dh = span.load(d_new_state);
    const Vec dc = span.load(d_new_cell) + dh * output * (1 - squashed * squashed);
    span.store(d_whole, dc);
    if (!d_gates.data) return;
    pour_into(d_gates, span, dc * candidate * input * (1 - input));
    pour_into(d_gates + width, span, dh * squashed * output * (1 - output));
    pour_into(d_gates + 2 * width, span, dc * input * (1 - candidate * candidate));
  });
}

void forget(const float* gate, const float* cell, Sink kept, size_t count) {
  sweep(count,
        [=](auto span) { pour_into(kept, span, sigmoid(span.load(gate)) * span.load(cell)); });
}

void forget_backward(const float* gate, const float* cell, const float* d_kept, Sink d_gate,
                     Sink d_cell, size_t count) {
  sweep(count, [=](auto span) {
    const Vec open = sigmoid(span.load(gate)), flow = span.load(d_kept) * open;
    if (d_gate.data) pour_into(d_gate, span, flow * span.load(cell) * (1 - open));
    if (d_cell.data) pour_into(d_cell, span, flow);
  });
}

// Gates lie in the order reset, update, candidate.
struct GruStep {
  Vec reset, update, recalled, candidate;

  template <class Span>
  PLAIT_INLINE GruStep(Span span, const float* from_input, const float* from_state, size_t width)
      : reset(sigmoid(span.load(from_input) + span.load(from_state))),
        update(sigmoid(span.load(from_input + width) + span.load(from_state + width))),
        recalled(span.load(from_state + 2 * width)),
        candidate(tanh(span.load(from_input + 2 * width) + reset * recalled)) {}
};

void gru(const float* from_input, const float* from_state, const float* state, float* new_state,
         size_t width) {
  sweep(width, [=](auto span) {
    const GruStep step(span, from_input, from_state, width);
    span.store(new_state, step.candidate + step.update * (span.load(state) - step.candidate));
  });
}

void gru_backward(const float* from_input, const float* from_state, const float* state,
                  const float* d_new_state, Sink d_from_input, Sink d_from_state, Sink d_state,
                  size_t width) {
  sweep(width, [=](auto span) {
    const GruStep step(span, from_input, from_state, width);
    const Vec dh = span.load(d_new_state);
    const Vec d_candidate = dh * (1 - step.update) * (1 - step.candidate * step.candidate);
    const Vec d_update = dh * (span.load(state) - step.candidate) * step.update * (1 - step.update);
    const Vec d_reset = d_candidate * step.recalled * step.reset * (1 - step.reset);
    const auto pour_gates = [&](Sink sink, Vec d_last) {
      if (!sink.data) return;
      pour_into(sink, span, d_reset);
      pour_into(sink + width, span, d_update);
      pour_into(sink + 2 * width, span, d_last);
    };
    pour_gates(d_from_input, d_candidate);
    pour_gates(d_from_state, d_candidate * step.reset);
    if (d_state.data) pour_into(d_state, span, dh * step.update);
  });
}

}  // namespace
}  // namespace plait

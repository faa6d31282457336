// The recurrent cells, after their products.
#include "base/error.h"
#include "primitives/registry.h"
#include "schedule/batch.h"

namespace plait {
namespace {

// The shape of the state that goes with `count` gates side by side in operand 0.
Shape state_shape(const Signature& signature, int64_t count) {
  const Shape& gates = signature.shape(0);
  if (gates.rank() == 0 || gates.back() == 0 || gates.back() % count != 0) {
    fail(Fault::value, "expected ", count, " gates along the last axis, got shape ", gates);
  }
  return gates.first(gates.rank() - 1) + Shape{gates.back() / count};
}

void expect_shape(const Signature& signature, size_t slot, const char* role, const Shape& wanted) {
  if (signature.shape(slot) == wanted) return;
  fail(Fault::value, "expected ", role, " of shape ", wanted, ", got ", signature.shape(slot));
}

Sink moved(Sink sink, size_t offset) {
  return {sink.data ? sink.data + offset : nullptr, sink.fresh};
}

// Takes the gates and, unless it is zero, the old cell. Gives the new state and the new cell.
// Its attribute is added to the forget gate.
class LstmCell final : public Primitive {
 public:
  LstmCell() : Primitive("lstm_cell") {}

  bool has_float_attributes() const override { return true; }

  Type infer(Signature& signature) const override {
    signature.expect(1, 2, 1);
    const Shape state = state_shape(signature, 4);
    if (signature.operands.size() == 2) expect_shape(signature, 1, "a cell", state);
    signature.parts = 2;
    signature.scratch = 5 * state.size();
    return state;
  }

  void forward(Batch& batch) const override {
    const Layout cell(batch.signature);
    for (size_t i = 0; i < batch.size(); ++i) {
      for (size_t at = 0; at < cell.size; at += cell.width) {
        float* state = batch.output(i) + at;
        kernels().lstm(batch.input(i, 0) + 4 * at, cell.given ? batch.input(i, 1) + at : nullptr,
                       cell.forget_bias, state, state + cell.size, cell.kept(batch, i, at),
                       cell.width);
      }
    }
  }

  void backward(Batch& batch) const override {
    const Layout cell(batch.signature);
    for (size_t i = 0; i < batch.size(); ++i) {
      // The smaller sink first: if it is a view of the gates, neither is fresh then.
      const Sink d_cell = cell.given ? batch.sink(i, 1) : Sink{};
      const Sink d_gates = batch.sink(i, 0);
      for (size_t at = 0; at < cell.size; at += cell.width) {
        const float* d_state = batch.gradient(i) + at;
        kernels().lstm_backward(
            cell.kept(batch, i, at), cell.given ? batch.input(i, 1) + at : nullptr, d_state,
            d_state + cell.size, moved(d_gates, 4 * at), moved(d_cell, at), cell.width);
      }
    }
  }

 private:
  struct Layout {
    explicit Layout(const Signature& signature)
        : size(signature.result->size),
          width(signature.result->shape.back()),
          given(signature.operands.size() == 2),
          forget_bias(attribute_float(signature.attributes[0])) {}

    float* kept(const Batch& batch, size_t i, size_t at) const {
      return batch.output(i) + 2 * size + 5 * at;
    }

    size_t size, width;
    bool given;
    float forget_bias;
  };
};

// Takes the gates, then each child's forget gate, then each child's cell. Gives state and cell.
class TreeCell final : public Primitive {
 public:
  TreeCell() : Primitive("tree_cell") {}

  Type infer(Signature& signature) const override {
    const size_t children = signature.operands.size() / 2;
    signature.expect(1 + 2 * children, 1 + 2 * children, 0);
    const Shape state = state_shape(signature, 3);
    for (size_t child = 1; child <= children; ++child) {
      expect_shape(signature, child, "a forget gate", state);
      expect_shape(signature, children + child, "a child's cell", state);
    }
    signature.parts = 2;
    return state;
  }

  void forward(Batch& batch) const override {
    const size_t size = batch.signature.result->size, width = batch.signature.result->shape.back();
    const size_t children = batch.signature.operands.size() / 2;
    for (size_t i = 0; i < batch.size(); ++i) {
      float *state = batch.output(i), *cell = state + size;
      std::fill_n(cell, size, 0.0f);
      for (size_t child = 1; child <= children; ++child) {
        kernels().forget(batch.input(i, child), batch.input(i, children + child), {cell}, size);
      }
      for (size_t at = 0; at < size; at += width) {
        kernels().tree(batch.input(i, 0) + 3 * at, state + at, cell + at, width);
      }
    }
  }

  void backward(Batch& batch) const override {
    const size_t size = batch.signature.result->size, width = batch.signature.result->shape.back();
    const size_t children = batch.signature.operands.size() / 2;
    const Buffer<float> d_cell(size);
    for (size_t i = 0; i < batch.size(); ++i) {
      const Sink d_gates = batch.sink(i, 0);
      for (size_t at = 0; at < size; at += width) {
        const float* d_state = batch.gradient(i) + at;
        kernels().tree_backward(batch.input(i, 0) + 3 * at, batch.output(i) + size + at, d_state,
                                d_state + size, moved(d_gates, 3 * at), &d_cell[at], width);
      }
      for (size_t child = 1; child <= children; ++child) {
        const Sink d_gate = batch.sink(i, child);
        kernels().forget_backward(batch.input(i, child), batch.input(i, children + child),
                                  d_cell.data(), d_gate, batch.sink(i, children + child), size);
      }
    }
  }
};

// Takes the input's gates, the state's gates and the state. Gives the new state.
class GruCell final : public Primitive {
 public:
  GruCell() : Primitive("gru_cell") {}

  Type infer(Signature& signature) const override {
    signature.expect(3, 3, 0);
    const Shape state = state_shape(signature, 3);
    expect_shape(signature, 2, "a state", state);
    expect_shape(signature, 1, "the state's gates", signature.shape(0));
    return state;
  }

  void forward(Batch& batch) const override {
    const size_t size = batch.signature.size(2), width = batch.signature.shape(2).back();
    for (size_t i = 0; i < batch.size(); ++i) {
      for (size_t at = 0; at < size; at += width) {
        kernels().gru(batch.input(i, 0) + 3 * at, batch.input(i, 1) + 3 * at,
                      batch.input(i, 2) + at, batch.output(i) + at, width);
      }
    }
  }

  void backward(Batch& batch) const override {
    const size_t size = batch.signature.size(2), width = batch.signature.shape(2).back();
    for (size_t i = 0; i < batch.size(); ++i) {
      const Sink d_state = batch.sink(i, 2);  // First, as for the LSTM.
      const Sink d_from_input = batch.sink(i, 0), d_from_state = batch.sink(i, 1);
      for (size_t at = 0; at < size; at += width) {
        kernels().gru_backward(batch.input(i, 0) + 3 * at, batch.input(i, 1) + 3 * at,
                               batch.input(i, 2) + at, batch.gradient(i) + at,
                               moved(d_from_input, 3 * at), moved(d_from_state, 3 * at),
                               moved(d_state, at), width);
      }
    }
  }
};

}  // namespace

Primitives cell_primitives() {
  return {std::make_shared<LstmCell>(), std::make_shared<TreeCell>(), std::make_shared<GruCell>()};
}

}  // namespace plait

// The LSTM's cell, after its products.
//
// The fusing pass could make it from its parts, but in two nodes, since it has two results, and
// only after copying the gates apart when there are several rows of them.
#include "base/error.h"
#include "graph/batch.h"
#include "ops/mapped.h"
#include "ops/registry.h"

namespace plait {
namespace {

// Takes the gates, a number to add to the forget gate, and the old cell. Gives (h, c).
class LstmCell final : public Mapped {
 public:
  LstmCell() : Mapped("lstm_cell", {}, cell_formula(), {0, 0, 0, 0, 1, 2}) {}

  Type infer(Signature& signature) const override {
    signature.expect_operands(3, 3);
    const Shape& gates = signature.shape(0);
    if (gates.rank() == 0 || gates.back() == 0 || gates.back() % 4 != 0) {
      fail(Fault::value, "expected 4 gates along the last axis, got shape ", gates);
    }
    const int64_t width = gates.back() / 4, rows = int64_t(signature.size(0)) / gates.back();
    const Shape state = gates.first(gates.rank() - 1) + Shape{width};
    if (signature.size(1) != 1) fail(Fault::value, "expected one bias, got ", signature.shape(1));
    // A number stands for a cell that holds it everywhere, as the first cell holds zero.
    const bool is_number = signature.shape(2).rank() == 0;
    if (!is_number && signature.shape(2) != state) {
      fail(Fault::value, "expected a cell of shape ", state, ", got ", signature.shape(2));
    }
    const Strides dense{width, 1}, gate{4 * width, 1}, repeated{};
    const Strides strides[] = {
        dense, gate, gate, gate, gate, repeated, is_number ? repeated : dense};
    Tiling tiling({rows, width}, strides);
    // A Map's rows must be contiguous, and gates of width 1 are so only as rows of one element.
    if (width == 1) std::swap(tiling.columns, tiling.rows);
    for (int64_t k = 0; k < 4; ++k) tiling.starts[1 + k] = k * width;
    plan(signature, tiling);
    signature.saved = LstmCells::saved_per_element * state.size();
    return state;
  }

  void forward(Batch& batch) const override {
    batch.device().has_lstm_cells() ? lower(batch, false) : Mapped::forward(batch);
  }

  // The kernel gives no gradient for the bias or for a cell that is one number.
  void backward(Batch& batch) const override {
    bool by_kernel = batch.device().has_lstm_cells();
    for (const Member member : batch) {
      by_kernel &= !member.needs_gradient(1) &&
                   (member.signature.shape(2).rank() > 0 || !member.needs_gradient(2));
    }
    by_kernel ? lower(batch, true) : Mapped::backward(batch);
  }

 private:
  [[gnu::flatten]] static void lower(Batch& batch, bool backward) {
    LstmCells& command = new_command<LstmCells>();
    command.backward = backward;
    for (const Member member : batch) {
      const Type& state = *member.signature.result;
      const size_t size = state.size, width = state.shape.back();
      const bool repeated = member.signature.shape(2).rank() == 0;
      // The cell first: if it is a view of the gates, neither is then overwritten.
      const Destination d_cell = backward && !repeated ? member.destination(2) : Destination{};
      const Destination d_gates = backward ? member.destination(0) : Destination{};
      const float *gates = member.input(0), *bias = member.input(1), *cell = member.input(2);
      float* output = member.output();
      for (size_t at = 0; at < size; at += width) {
        const float* gradient = backward ? member.gradient() + at : nullptr;
        command.rows.push_back(
            {width, gates + 4 * at, bias, repeated ? cell : cell + at, repeated, output + at,
             output + size + at, output + 2 * size + LstmCells::saved_per_element * at, gradient,
             backward ? gradient + size : nullptr, d_gates + 4 * at, d_cell + at});
      }
    }
    batch.device().submit(command);
  }

  static Formula cell_formula() {
    enum : Formula::Value { input, forget, output, candidate, forget_bias, old_cell, count };
    Formula formula{count};
    const auto call = [&](const char* name, Formula::Value a, Formula::Value b = 0) {
      return formula.call(function_named(name), {a, b});
    };
    const auto gated = [&](Formula::Value gate, Formula::Value value) {
      return call("multiply", call("sigmoid", gate), value);
    };
    const Formula::Value remembered = gated(call("add", forget, forget_bias), old_cell);
    const Formula::Value cell = call("add", remembered, gated(input, call("tanh", candidate)));
    formula.results = {gated(output, call("tanh", cell)), cell};
    return formula;
  }
};

}  // namespace

Primitives cell_primitives() { return {std::make_shared<LstmCell>()}; }

}  // namespace plait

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
    batch.device().has_lstm_cells() ? lower<false>(batch) : Mapped::forward(batch);
  }

  void backward(Batch& batch) const override {
    bool by_kernel = batch.device().has_lstm_cells();
    // The kernel gives no gradient for the bias or for a cell that is one number.
    batch.for_each_run([&](const Members& run, const Signature& signature) {
      const bool repeated = signature.shape(2).rank() == 0;
      for (const Member member : run) {
        by_kernel &= !member.needs_gradient(1) && !(repeated && member.needs_gradient(2));
      }
    });
    by_kernel ? lower<true>(batch) : Mapped::backward(batch);
  }

 private:
  template <bool backward>
  [[gnu::flatten]] static void lower(Batch& batch) {
    LstmCells& command = new_command<LstmCells>();
    command.backward = backward;
    batch.for_each_run([&](const Members& run, const Signature& signature) {
      const size_t size = signature.result->size, width = signature.result->shape.back();
      const bool repeated = signature.shape(2).rank() == 0;
      LstmCells::Cell* cell = command.cells.extend(run.size());
      for (const Member member : run) {
        cell->size = uint32_t(size), cell->width = uint32_t(width), cell->old_repeated = repeated;
        cell->old = member.floats(2), cell->results = member.output();
        if constexpr (backward) {
          cell->d_results = member.gradient();
          // The old cell first: if it is a view of the gates, neither is then overwritten.
          cell->d_old = repeated ? Destination{} : member.destination(2, size);
          cell->d_gates = member.destination(0, 4 * size);
        } else {
          cell->gates = member.floats(0), cell->forget_bias = member.floats(1);
        }
        ++cell;
      }
    });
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

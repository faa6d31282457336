// The LSTM's cell, after its products.
//
// The fusing pass could make it from its parts, but in two nodes, since it has two results, and
// only after copying the gates apart when there are several rows of them.
#include "base/error.h"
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
    return state;
  }

 private:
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

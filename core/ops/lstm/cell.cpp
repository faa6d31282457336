// The LSTM's cell, after its products.
//
// The fusing pass could make it from its parts, but in two nodes, since it has two results, and
// only after copying the gates apart when there are several rows of them.
#include "ops/lstm/cell.h"

#include "base/error.h"
#include "base/process.h"
#include "graph/batch.h"
#include "ops/mapped.h"
#include "ops/registry.h"

namespace plait {
namespace {

// The formula's inputs, as its expressions number them. Then come what only the gradients' read,
// and what those give.
enum Number : Formula::Value {
  input,
  forget,
  output,
  candidate,
  forget_bias,
  old_cell,
  new_state,
  new_cell,
  d_state,
  d_cell,
  d_gates,
  nowhere = d_gates + forget_bias,
  d_old
};

Formula cell_formula() {
  Formula formula{new_state};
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

Map::Argument argument_of(const LstmCells::Cell& cell, size_t number) {
  const auto at = [&](const float* data, uint32_t stride) {
    return Map::Argument{reinterpret_cast<std::byte*>(const_cast<float*>(data)), stride,
                         stride == 0};
  };
  const uint32_t width = cell.width;
  if (number < forget_bias) return at(cell.gates + number * width, 4 * width);
  if (number == forget_bias) return at(cell.forget_bias, 0);
  if (number < d_gates) {
    const float* dense[] = {cell.old, cell.state, cell.cell, cell.d_state, cell.d_cell};
    return at(dense[number - old_cell], width);
  }
  if (number < nowhere) return at(cell.d_gates.data + (number - d_gates) * width, 4 * width);
  return at(number == d_old ? cell.d_old.data : nullptr, width);
}

void map_cells(Device& device, const LstmCells& command, const ScalarExpression& expression,
               std::initializer_list<size_t> outputs) {
  Map& map = new_command<Map>();
  map.expression = &expression, map.domain = DType::float32, map.wanted = 0;
  for (size_t at = 0; size_t number : outputs) map.wanted |= (number != nowhere) << at++;
  const size_t count = expression.inputs.size() + outputs.size();
  std::fill_n(map.dtypes.extend(count), count, DType::float32);
  for (const LstmCells::Cell& cell : command.cells) {
    map.blocks.push_back({cell.size / cell.width, cell.width});
    for (size_t number : expression.inputs) map.arguments.push_back(argument_of(cell, number));
    for (size_t number : outputs) map.arguments.push_back(argument_of(cell, number));
  }
  device.submit(map);
}

struct Expressions {
  const Formula formula = cell_formula();
  const ScalarExpression forward = formula.forward(), backward = formula.backward().expression,
                         completion = formula.completion();
};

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
        cell->old = member.floats(2), cell->state = member.output();
        cell->cell = cell->state + size, cell->saved = cell->cell + size;
        if constexpr (backward) {
          cell->d_state = member.gradient(), cell->d_cell = cell->d_state + size;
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
};

}  // namespace

void run_lstm_cells(Device& device, const LstmCells& command) {
  if (device.has_lstm_cells()) return device.submit(command);
  const Expressions& expressions = immortal<Expressions>();
  if (!command.backward)
    return map_cells(device, command, expressions.forward, {new_state, new_cell});
  map_cells(device, command, expressions.backward,
            {d_gates, d_gates + 1, d_gates + 2, d_gates + 3, nowhere, d_old});
}

void complete_lstm_cells(Device& device, const LstmCells& command) {
  map_cells(device, command, immortal<Expressions>().completion, {nowhere, d_cell});
}

Primitives lstm_primitives() { return {std::make_shared<LstmCell>(), lstm_steps_primitive()}; }

}  // namespace plait

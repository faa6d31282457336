// Consecutive steps of an LSTM as one node, so that they are recorded and scheduled only once.
#include "base/error.h"
#include "graph/batch.h"
#include "ops/lstm/cell.h"
#include "ops/registry.h"

namespace plait {
namespace {

enum Slot { matrix_slot, bias_slot, state_slot, cell_slot, first_gates_slot };

// A step saves what the kernel does, and then its cell. Without that kernel it saves its gates.
constexpr size_t saved_per_element = LstmCells::saved_per_element + 1;

// Room for that many floats which leaves the next ones at the start of a cache line.
constexpr size_t padded(size_t count) { return (count + 15) / 16 * 16; }

// One member of a batch.
struct Sequence {
  float* result(size_t part) const { return member->output() + part * size; }
  const float* old_state(size_t step) const {
    return step == 0 ? member->floats(state_slot) : result(step - 1);
  }
  float* saved(size_t step) const {
    return keeps_all ? result(length + 1 + step * saved_per_element)
                     : d_state() + step % 2 * saved_per_element * size;
  }
  float* cell(size_t step) const {
    return step + 1 == length ? result(length) : saved(step) + (saved_per_element - 1) * size;
  }
  const float* given_gates(size_t step) const { return member->floats(first_gates_slot + step); }
  float* gradient(size_t part) const {
    return const_cast<float*>(member->gradient()) + part * size;
  }
  // The room has a step's gates, and then what flows into its old state and its old cell. Without
  // gradients, what the last two steps have saved lies there instead.
  size_t room_size() const { return (4 + (keeps_all ? 3 : 2 * saved_per_element)) * padded(size); }
  float* d_state() const { return room + 4 * padded(size); }
  float* d_cell(size_t step) const { return room + (5 + step % 2) * padded(size); }
  LstmCells::Cell& add_cell(size_t step, LstmCells& command) const {
    LstmCells::Cell& to = *command.cells.extend(1);
    to.size = size, to.width = width, to.old_repeated = false;
    to.old = step == 0 ? member->floats(cell_slot) : cell(step - 1);
    to.state = result(step), to.cell = cell(step), to.saved = saved(step);
    to.gates = to.saved, to.forget_bias = bias;
    return to;
  }

  const Member* member;
  const float* bias;
  uint32_t size, width, length;
  uint32_t wanted;  // How many of its steps are to run.
  bool keeps_all;
  float* room;
};

// Sequences that have one matrix, and take their steps together. The longest come first.
struct Group {
  const Member& first() const { return *sequences[0].member; }
  std::span<Sequence> at(size_t step) const {
    return {sequences.begin(), std::ranges::partition_point(sequences, [&](const Sequence& one) {
              return one.wanted > step;
            })};
  }
  // Starts a product with the matrix, or with its transpose.
  Product& product(bool backward) const {
    Product& command = new_command<Product>();
    command.groups.push_back(backward ? transposed : plain);
    return command;
  }

  std::span<Sequence> sequences;
  size_t width;
  Product::Group plain, transposed;
};

// Calls run(group) for each. A group is small enough for its steps to stay in the cache.
void for_each_group(Batch& batch, bool backward, auto run) {
  const size_t most_rows = batch.device().policy().save_launches ? SIZE_MAX : 96;
  std::vector<Member> members;
  members.reserve(batch.size());
  SmallVector<Sequence> all;
  for (const Member each : batch) {
    const Member& member = members.emplace_back(each);
    const Signature& signature = member.signature;
    const auto length = uint32_t(signature.parts - 1);
    // No gradient is not a gradient of zero, so steps that the loss does not use pass nothing on.
    uint32_t wanted = length;
    while (backward && !member.is_reached(length) && !member.is_reached(wanted - 1)) --wanted;
    all.push_back({&member, member.floats(bias_slot), uint32_t(signature.result->size),
                   uint32_t(signature.result->shape.back()), length, wanted,
                   signature.with_gradients});
  }
  const auto matrix_of = [](const Sequence& one) {
    return std::pair(std::bit_cast<uint64_t>(one.member->operand(matrix_slot)), one.width);
  };
  std::ranges::sort(all, {}, [&](const Sequence& one) {
    return std::tuple(matrix_of(one), ~one.wanted, one.member);
  });
  for (auto first = all.begin(), end = first; first != all.end(); first = end) {
    size_t rows = 0, floats = 0;
    for (; end != all.end() && matrix_of(*end) == matrix_of(*first) && rows < most_rows; ++end) {
      rows += end->size / end->width, floats += end->room_size();
    }
    float* room = batch.temporary(floats);
    for (Sequence& one : std::span(first, end)) {
      one.room = std::exchange(room, room + one.room_size());
    }
    const size_t width = first->width;
    const Array* stored = first->member->array(matrix_slot);
    const Product::Group plain{
        .right = {Matrix::plain, width, 4 * width, first->member->floats(matrix_slot), 4 * width},
        .packed = stored ? &stored->packed : nullptr,
        .storage = stored ? stored->type.storage : Storage::plain,
        .precision = batch.precision()};
    Product::Group transposed = plain;
    transposed.right = {Matrix::transposed, 4 * width, width, plain.right.data, 4 * width};
    transposed.sums_in_any_order = true;
    run(Group{{first, end}, width, plain, transposed});
    batch.recycle_temporaries();
  }
}

// Adds a sequence's rows to the product's one group. The addend may be null.
[[gnu::always_inline]] inline void add_rows(Product& product, const Sequence& one, const float* x,
                                            float* y, const float* addend) {
  Product::Group& group = product.groups[0];
  for (size_t done = 0, at = 0; done < one.size; done += one.width, at += group.right.columns) {
    product.add_row(std::exchange(x, x + group.right.inner), y + at,
                    addend ? addend + at : nullptr);
    ++group.rows;
  }
}

// Passes a group's gradients on to its operands.
class Outflow {
 public:
  Outflow(Batch& batch, const Group& group) : batch_(batch), group_(group) {}
  ~Outflow() { batch_.finish(); }  // After an error, a worker may still read the temporaries.

  // Where to write the gradient of a step's gates.
  float* gates(const Sequence& one, size_t step) {
    Destination to = one.member->destination(first_gates_slot + step, 4 * one.size);
    if (!to.overwrite) {
      float* apart = batch_.temporary(4 * one.size);
      add(apart, to, 4 * one.size);
      to.data = apart;
    }
    const float* state = one.old_state(step);
    for (size_t at = 0; at < one.size; at += one.width) {
      outer_.left.push_back(state + at), outer_.right_rows.push_back(to.data + 4 * at);
    }
    return to.data;
  }

  // Once enough rows have gathered, another core can start on the matrix's gradient.
  void end_step(size_t step) {
    const size_t rows = outer_.left.size(), width = group_.width;
    if (step > 0 && rows < batch_.device().policy().rows_per_weight_gradient) return;
    if (const Member& member = group_.first(); member.needs_gradient(matrix_slot)) {
      const bool lends = member.is_parameter(matrix_slot);
      outer_.groups.push_back({.rows = width,
                               .right = {Matrix::scattered, rows, 4 * width},
                               .precision = batch_.precision()});
      outer_.add_result_rows(
          lends ? member.lent_destination(matrix_slot) : member.destination(matrix_slot), width,
          4 * width);
      lends ? batch_.start(outer_) : batch_.device().submit(outer_);
    }
    outer_.clear();
  }

  // The sums wait for the matrix's gradient, since they may add to what that reads.
  void finish() {
    batch_.finish();
    for (const Sequence& one : group_.sequences) {
      add(one.d_state(), one.member->destination(state_slot, one.size), one.size);
      add(one.d_cell(0), one.member->destination(cell_slot, one.size), one.size);
    }
    if (!sum_.items.empty()) batch_.device().submit(sum_);
  }

 private:
  struct OuterProduct : Product {};  // A type of its own, since the steps use the thread's Product.

  void add(const float* term, Destination to, size_t size) {
    if (to.data) sum_.items.push_back({to, size, 1}), sum_.terms.push_back(term);
  }

  Batch& batch_;
  const Group& group_;
  Product& outer_ = new_command<OuterProduct>();
  Sum& sum_ = new_command<Sum>();
};

// With no outflow, each state's own gradient gets what flows into it from the later steps.
void go_back(Device& device, const Group& group, Outflow* outflow) {
  for (size_t step = group.sequences[0].wanted; step-- > 0;) {
    Product& product = group.product(true);
    LstmCells& command = new_command<LstmCells>();
    for (const Sequence& one : group.at(step)) {
      const bool is_last = step + 1 == one.wanted;
      LstmCells::Cell& cell = one.add_cell(step, command);
      cell.d_state = is_last || !outflow ? one.gradient(step) : one.d_state();
      cell.d_cell = is_last ? one.gradient(one.length) : one.d_cell(step + 1);
      cell.d_old = {one.d_cell(step), true};
      cell.d_gates = {outflow ? outflow->gates(one, step) : one.room, true};
      float* own = step > 0 ? one.gradient(step - 1) : nullptr;
      if (outflow || own)
        add_rows(product, one, cell.d_gates.data, outflow ? one.d_state() : own, own);
    }
    command.backward = true;
    run_lstm_cells(device, command);
    if (!product.out.empty()) device.submit(product);
    if (outflow) outflow->end_step(step);
  }
  if (outflow) outflow->finish();
}

// Takes the recurrent matrix, a number to add to the forget gate, the state and the cell, and then
// what each step's input adds to the gates. Gives each step's state, and then the last cell.
class LstmSteps final : public Primitive {
 public:
  LstmSteps() : Primitive("lstm_steps") {}

  bool reads_narrow(size_t slot, std::span<const int64_t>,
                    std::span<const Type* const>) const override {
    return slot == matrix_slot;
  }

  Type infer(Signature& signature) const override {
    signature.expect_operands(first_gates_slot + 1, first_gates_slot + Node::most_parts - 1);
    const Shape &state = signature.shape(state_slot), &matrix = signature.shape(matrix_slot);
    const int64_t width = state.rank() == 0 ? 0 : state.back();
    if (state.size() == 0 || width == 0 || signature.shape(cell_slot) != state) {
      fail(Fault::value, "expected a state and a cell of one shape, got ", state, " and ",
           signature.shape(cell_slot));
    }
    if (matrix.rank() < 2 || matrix.back() != 4 * width || matrix[matrix.rank() - 2] != width ||
        matrix.size() != size_t(4 * width * width) || signature.size(bias_slot) != 1) {
      fail(Fault::value, "expected a matrix of shape ", Shape{width, 4 * width},
           " and one bias, got ", matrix, " and ", signature.shape(bias_slot));
    }
    const Shape gates = state.first(state.rank() - 1) + Shape{4 * width};
    for (size_t slot = first_gates_slot; slot < signature.arity; ++slot) {
      if (signature.shape(slot) == gates) continue;
      fail(Fault::value, "expected gates of shape ", gates, ", got ", signature.shape(slot));
    }
    const size_t length = signature.arity - first_gates_slot;
    if (state.size() > Shape::max_size / Node::most_parts)
      fail(Fault::value, "expected a smaller state, got ", state);
    signature.parts = length + 1, signature.steps = length;
    signature.saved = signature.with_gradients * length * saved_per_element * state.size();
    signature.work = length * state.size() * (4 * width + 128);
    signature.gain = Signature::Gain::much;
    signature.batch_key = signature.shared(matrix_slot);
    return state;
  }

  [[gnu::flatten]] void forward(Batch& batch) const override {
    Device& device = batch.device();
    const bool by_kernel = device.has_lstm_cells();
    for_each_group(batch, false, [&](const Group& group) {
      for (size_t step = 0; step < group.sequences[0].wanted; ++step) {
        Product& product = group.product(false);
        LstmCells& command = new_command<LstmCells>();
        for (const Sequence& one : group.at(step)) {
          LstmCells::Cell& cell = one.add_cell(step, command);
          float* gates = by_kernel ? one.room : cell.saved;
          add_rows(product, one, one.old_state(step), gates, one.given_gates(step));
          cell.gates = gates;
        }
        device.submit(product);
        command.backward = false;
        run_lstm_cells(device, command);
      }
    });
  }

  [[gnu::flatten]] void backward(Batch& batch) const override {
    for_each_group(batch, true, [&](const Group& group) {
      Outflow outflow(batch, group);
      go_back(batch.device(), group, &outflow);
    });
  }

  void complete_gradients(Batch& batch) const override {
    for_each_group(batch, true, [&](const Group& group) {
      go_back(batch.device(), group, nullptr);
      for (const Sequence& one : group.sequences) {
        if (one.wanted < one.length) continue;
        const size_t last = one.length - 1;
        Product& product = group.product(false);
        add_rows(product, one, one.old_state(last), one.room, one.given_gates(last));
        batch.device().submit(product);
        LstmCells& command = new_command<LstmCells>();
        LstmCells::Cell& cell = one.add_cell(last, command);
        cell.gates = one.room, cell.d_state = one.gradient(last),
        cell.d_cell = one.gradient(last + 1);
        complete_lstm_cells(batch.device(), command);
      }
    });
  }
};

}  // namespace

std::shared_ptr<const Primitive> lstm_steps_primitive() { return std::make_shared<LstmSteps>(); }

}  // namespace plait

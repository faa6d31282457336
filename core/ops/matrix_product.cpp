#include "ops/matrix_product.h"

#include "base/error.h"
#include "graph/batch.h"

namespace plait {
namespace {

using Plan = MatrixProduct::Plan;

const Plan& plan_of(const Member& member) { return member.signature.plan<Plan>(); }

Plan::Batching batching_of(const Batch& batch) { return plan_of(batch[0]).batching; }

// Members of one signature that have the same matrix, as one of their parts and groups.
struct Piece {
  size_t result_offset() const {
    return part * signature.result->size + index * plan.rows * plan.columns;
  }
  const Plan::Group& group() const { return plan.groups[index]; }
  size_t matrix_slot() const { return plan.matrix_of(part); }
  bool matrix_is_whole() const {
    return signature.size(matrix_slot()) == plan.inner * plan.columns;
  }
  // Calls visit(member, the number of its rows) for each. One row, the usual case, needs no loop.
  [[gnu::always_inline]] void for_each_member(auto visit) const {
    if (plan.rows == 1) {
      for (const Member member : members) visit(member, 1);
    } else {
      for (const Member member : members) visit(member, plan.rows);
    }
  }

  const Members members;
  const Signature& signature;
  const Plan& plan;
  size_t part, index;
};

// The members in an order that puts those with the same matrix together.
[[gnu::noinline]] std::vector<Node*> order_by_matrix(const Batch& batch) {
  const auto matrix_of = [](const Node* node) {
    return node->operands[node->signature->plan<Plan>().matrix_slot].node;
  };
  std::vector<Node*> order(batch.nodes.begin(), batch.nodes.end());
  // There are seldom more than two matrices, so the first one's members are taken out unsorted.
  const auto rest = std::ranges::stable_partition(
      order, [&, first = matrix_of(order[0])](Node* node) { return matrix_of(node) == first; });
  if (!std::ranges::is_sorted(rest, {}, matrix_of)) std::ranges::stable_sort(rest, {}, matrix_of);
  return order;
}

// Calls add(piece) for each piece whose first member is wanted(member, plan, part), after
// start(piece) if its matrix is not the last one's.
[[gnu::always_inline]] inline void for_each_piece(const Batch& batch, auto wanted, auto start,
                                                  auto add) {
  const bool in_order = batch.size() < 3 || batching_of(batch) == Plan::Batching::by_matrix;
  const auto order = in_order ? std::vector<Node*>() : order_by_matrix(batch);
  const Members ordered = batch.with(in_order ? batch.nodes : order);
  for (size_t part = 0; part < batch[0].signature.parts; ++part) {
    std::tuple<NodeId, size_t, size_t, size_t, bool> last{no_node, 0, 0, 0, false};
    ordered.for_each_run([&](const Members& run, const Signature& signature) {
      const Plan& plan = signature.plan<Plan>();
      const bool has_one_matrix = signature.deferred_rows > 0 && plan.groups.size() == 1;
      for (size_t at = 0, count; at < run.size(); at += count) {
        count = 1;
        if (!wanted(run[at], plan, part)) continue;
        if (has_one_matrix) count = run.size() - at;
        const Operand operand = run[at].operand(plan.matrix_of(part));
        for (size_t index = 0; index < plan.groups.size(); ++index) {
          const Piece piece{run.with(run.nodes.subspan(at, count)), signature, plan, part, index};
          const std::tuple matrix{operand.node, operand.offset + piece.group().matrix, plan.inner,
                                  plan.columns, plan.transposed};
          if (matrix != last) start(piece);
          last = matrix;
          add(piece);
        }
      }
    });
  }
}

// Adds rows to a product's last group, through pointers that stay in registers.
class NewRows {
 public:
  NewRows(Product& product, const Piece& piece) : product_(product) {
    const size_t most = piece.members.size() * piece.plan.rows;
    left_ = product.left.extend(most), out_ = product.out.extend(most);
    addend_ = product.addend.extend(most);
  }
  ~NewRows() {
    product_.groups.back().rows += count_;
    product_.left.truncate_at(left_ + count_), product_.out.truncate_at(out_ + count_);
    product_.addend.truncate_at(addend_ + count_);
  }

  void add(const float* row, float* result, const float* term) {
    left_[count_] = row, out_[count_] = result, addend_[count_] = term;
    ++count_;
  }

 private:
  Product& product_;
  const float **left_, **addend_;
  float** out_;
  size_t count_ = 0;
};

// With `backward`, the group multiplies by the matrix's transpose. A gradient's terms add up in the
// order of the schedule anyway, so its product may sum in whichever order is fastest.
Product::Group group_of(const Piece& piece, bool backward) {
  const Plan& plan = piece.plan;
  const Member member = piece.members[0];
  const Matrix matrix{plan.transposed != backward ? Matrix::transposed : Matrix::plain,
                      backward ? plan.columns : plan.inner, backward ? plan.inner : plan.columns,
                      member.floats(piece.matrix_slot()) + piece.group().matrix,
                      plan.transposed ? plan.inner : plan.columns};
  const Array* stored = piece.matrix_is_whole() ? member.array(piece.matrix_slot()) : nullptr;
  return {.right = matrix,
          .packed = stored ? &stored->packed : nullptr,
          .storage = stored ? stored->type.storage : Storage::plain,
          .sums_in_any_order = backward};
}

void submit(Product& product, Batch& batch, bool in_background = false) {
  for (Product::Group& group : product.groups) group.precision = batch.precision();
  if (product.groups.empty()) return;
  in_background ? batch.start(product) : batch.device().submit(product);
}

// A back end works through a group column by column. If its rows are shifted against each other,
// one that is overwritten might so lose what another has added, and is therefore cleared and added
// to.
void add_where_rows_are_shifted(Product& product, Device& device) {
  size_t first = 0;
  for (const Product::Group& group : product.groups) {
    for (size_t row = first; group.overlap == Product::Overlap::partial && row < first + group.rows;
         ++row) {
      if (product.addend[row]) continue;
      device.zero(product.out[row], group.right.columns * sizeof(float));
      product.addend[row] = product.out[row];
    }
    first += group.rows;
  }
}

// Neighbouring rows whose gradients go to one place, as all of a bias's do, are summed together.
// In batches by size, a bias is `deferred` with its matrix.
void addend_gradient(Batch& batch, bool deferred) {
  const bool defers = batching_of(batch) == Plan::Batching::by_size;
  if (deferred && !defers) return;
  Sum& sum = new_command<Sum>();
  const auto add = [&](const float* term, Destination to, size_t width) {
    const bool continues = !sum.items.empty() && sum.items.back().total.data == to.data &&
                           sum.items.back().width == width;
    continues ? void(++sum.items.back().count) : sum.items.push_back({to, width, 1});
    sum.terms.push_back(term);
  };
  for (size_t part = 0; part < batch[0].signature.parts; ++part) {
    batch.for_each_run([&](const Members& run, const Signature& signature) {
      const Plan& plan = signature.plan<Plan>();
      const size_t slot = plan.addend_of(part), size = signature.result->size;
      if (!plan.has_addend || (defers && deferred != signature.is_shared(slot))) return;
      const bool is_whole = signature.size(slot) == size;
      for (const Member member : run) {
        if (!member.needs_gradient(slot) || !member.is_reached(part)) continue;
        const float* dy = member.gradient() + part * size;
        if (is_whole) {
          add(dy, member.destination(slot, size), size);
          continue;
        }
        float* to = member.accumulator(slot);
        for (const Plan::Group& group : plan.groups) {
          for (size_t row = 0; row < plan.rows; ++row, dy += plan.columns) {
            add(dy, {to + group.addend + row * plan.addend_step}, plan.columns);
          }
        }
      }
    });
  }
  if (!sum.items.empty()) batch.device().submit(sum);
}

size_t operands_of_first(const Signature& signature) {
  const size_t count = signature.operands.size();
  const int64_t more = signature.attributes[MatrixProduct::merged];
  if (more == 0) signature.expect_operands(2, 3);
  for (size_t each : {1, 2}) {
    if (more >= 0 && count == 1 + (1 + size_t(more)) * each) return 1 + each;
  }
  fail(Fault::value, "expected the operands of ", more, " more products, got ", count, " tensors");
}

}  // namespace

Type MatrixProduct::infer(Signature& signature) const {
  signature.parts = 1 + signature.attributes[merged];
  return plan_one(signature, operands_of_first(signature));
}

void MatrixProduct::adopt(Signature& signature, Plan plan) {
  // One column lies in memory just as one row does, and dot products suit it better.
  plan.transposed = plan.transposed || plan.columns == 1;
  plan.has_addend = operands_of_first(signature) > addend_slot;
  const size_t rows = plan.rows * plan.groups.size();
  signature.work = 1 + signature.parts * rows * plan.inner * plan.columns;
  signature.is_product = true;
  signature.gain = Signature::Gain::some;
  if (signature.is_shared(plan.matrix_slot)) {
    signature.gain = Signature::Gain::much;
    signature.deferred_rows = std::max<size_t>(rows, 1);
    // To save launches, different matrices of one size share a batch.
    const bool by_size = signature.device->policy().save_launches;
    plan.batching = by_size ? Plan::Batching::by_size : Plan::Batching::by_matrix;
    const uint32_t matrix =
        by_size ? uint32_t(plan.inner * plan.columns) : signature.shared(plan.matrix_slot);
    signature.batch_key = (uint64_t(matrix) + 1) << 32 | signature.parts;
  }
  if (!signature.is_shared(plan.rows_slot) && signature.unshared_count == 1) {
    signature.only_varying_slot = plan.rows_slot;
  }
  signature.set_plan(std::move(plan));
}

[[gnu::flatten]] void MatrixProduct::forward(Batch& batch) const {
  Product& product = new_command<Product>();
  for_each_piece(
      batch, [](auto&&...) { return true; },
      [&](const Piece& piece) { product.groups.push_back(group_of(piece, false)); },
      [&](const Piece& piece) {
        const Plan& plan = piece.plan;
        const size_t rows_slot = plan.rows_slot, addend_slot = plan.addend_of(piece.part);
        const size_t result_offset = piece.result_offset();
        const bool has_addend = plan.has_addend;
        const Plan::Group group = piece.group();
        NewRows added(product, piece);
        piece.for_each_member([&](const Member& member, size_t rows) {
          const float* x = member.floats(rows_slot) + group.rows;
          const float* addend = has_addend ? member.floats(addend_slot) + group.addend : nullptr;
          float* y = member.output() + result_offset;
          for (size_t row = 0; row < rows; ++row) {
            added.add(x + row * plan.inner, y + row * plan.columns,
                      addend ? addend + row * plan.addend_step : nullptr);
          }
        });
      });
  submit(product, batch);
}

[[gnu::flatten]] void MatrixProduct::backward(Batch& batch) const {
  addend_gradient(batch, false);
  Product& product = new_command<Product>();
  const auto wanted = [](const Member& member, const Plan& plan, size_t part) {
    return member.needs_gradient(plan.rows_slot) && member.is_reached(part);
  };
  for_each_piece(
      batch, wanted, [&](const Piece& piece) { product.groups.push_back(group_of(piece, true)); },
      [&](const Piece& piece) {
        const Plan& plan = piece.plan;
        const size_t slot = plan.rows_slot, size = piece.signature.size(slot), part = piece.part;
        const size_t result_offset = piece.result_offset(), first = piece.group().rows;
        const bool one_group = plan.groups.size() == 1, is_merged = piece.signature.parts > 1;
        Product::Overlap& overlap = product.groups.back().overlap;
        NewRows added(product, piece);
        piece.for_each_member([&](const Member& member, size_t rows) {
          if (is_merged && !member.is_reached(part)) return;
          const Destination dx =
              one_group ? member.destination(slot, size) : Destination{member.accumulator(slot)};
          if (!dx.data) return;
          if (!dx.overwrite) {
            // Another member may have the same operand, or a view of it that starts within a row.
            const size_t start = member.operand(slot).offset + first;
            const bool aligned = start == 0 || plan.inner == 0 || start % plan.inner == 0;
            overlap = std::max(overlap,
                               aligned ? Product::Overlap::whole_rows : Product::Overlap::partial);
          }
          const float* dy = member.gradient() + result_offset;
          for (size_t row = 0; row < rows; ++row) {
            float* out = dx.data + first + row * plan.inner;
            added.add(dy + row * plan.columns, out, dx.overwrite ? nullptr : out);
          }
        });
      });
  add_where_rows_are_shifted(product, batch.device());
  submit(product, batch);
}

[[gnu::flatten]] void MatrixProduct::backward_deferred(Batch& batch) const {
  addend_gradient(batch, true);
  // Nothing else in backward reads a parameter's gradient, so it need not be waited for. Merged
  // matrices are all parameters.
  const bool in_background = batching_of(batch) == Plan::Batching::by_matrix &&
                             batch[0].is_parameter(plan_of(batch[0]).matrix_slot);
  Product& product = new_command<Product>();
  const auto wanted = [](const Member& member, const Plan& plan, size_t part) {
    return member.needs_gradient(plan.matrix_of(part)) && member.is_reached(part);
  };
  for_each_piece(
      batch, wanted,
      [&](const Piece& piece) {
        const Member member = piece.members[0];
        const Plan& plan = piece.plan;
        const size_t slot = piece.matrix_slot();
        Destination to = in_background ? member.lent_destination(slot) : member.destination(slot);
        if (to.overwrite && !piece.matrix_is_whole()) {
          batch.device().zero(to.data, member.signature.size(slot) * sizeof(float));
          to.overwrite = false;
        }
        to = to + piece.group().matrix;
        const size_t rows = plan.transposed ? plan.columns : plan.inner;
        const size_t columns = plan.transposed ? plan.inner : plan.columns;
        product.groups.push_back({rows, {Matrix::scattered, 0, columns}});
        product.add_result_rows(to, rows, columns);
      },
      [&](const Piece& piece) {
        const Plan& plan = piece.plan;
        const size_t slot = plan.rows_slot, matrix_slot = piece.matrix_slot(), part = piece.part;
        const size_t result_offset = piece.result_offset(), first = piece.group().rows;
        const size_t most = piece.members.size() * plan.rows;
        const bool is_merged = piece.signature.parts > 1;
        const float **left = product.left.extend(most), **right = product.right_rows.extend(most);
        const auto [xs, dys] = plan.transposed ? std::pair(right, left) : std::pair(left, right);
        size_t count = 0;
        piece.for_each_member([&, xs = xs, dys = dys](const Member& member, size_t rows) {
          if ((is_merged && !member.is_reached(part)) || !member.needs_gradient(matrix_slot))
            return;
          const float *x = member.floats(slot) + first, *dy = member.gradient() + result_offset;
          for (size_t row = 0; row < rows; ++row, ++count) {
            xs[count] = x + row * plan.inner, dys[count] = dy + row * plan.columns;
          }
        });
        product.left.truncate_at(left + count), product.right_rows.truncate_at(right + count);
        product.groups.back().right.inner += count;
      });
  submit(product, batch, in_background);
}

}  // namespace plait

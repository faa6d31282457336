#include "ops/matrix_product.h"

#include "base/error.h"
#include "graph/batch.h"

namespace plait {
namespace {

using Plan = MatrixProduct::Plan;

const Plan& plan_of(const Member& member) { return member.signature.plan<Plan>(); }

Plan::Batching batching_of(const Batch& batch) { return plan_of(batch[0]).batching; }

// One matrix of a member, and where the rows that meet it start.
struct Piece {
  size_t result_offset() const {
    return part * member.signature.result->size + index * plan.rows * plan.columns;
  }
  const float* rows() const { return member.input(plan.rows_slot) + plan.groups[index].rows; }
  size_t matrix_slot() const { return plan.matrix_of(part); }
  size_t matrix_offset() const { return plan.groups[index].matrix; }
  bool matrix_is_whole() const {
    return member.signature.size(matrix_slot()) == plan.inner * plan.columns;
  }

  const Member& member;
  const Plan& plan;
  size_t part, index;
};

// The members in an order that puts those with the same matrix together.
// Each entry has the matrix in its upper half, and the member in its lower one.
[[gnu::noinline]] std::vector<uint64_t> order_by_matrix(const Batch& batch) {
  std::vector<uint64_t> order(batch.size());
  for (size_t at = 0; at < order.size(); ++at) {
    order[at] = uint64_t(batch[at].operand(plan_of(batch[at]).matrix_slot).node) << 32 | at;
  }
  // There are seldom more than two matrices, so the first one's members are taken out unsorted.
  const auto rest = std::ranges::stable_partition(
      order, [first = order[0] >> 32](uint64_t entry) { return entry >> 32 == first; });
  if (!std::ranges::is_sorted(rest)) std::ranges::sort(rest);
  return order;
}

// Calls add(piece) for each wanted piece, after start(piece) if its matrix is not the last one's.
[[gnu::always_inline]] inline void for_each_piece(const Batch& batch, auto wanted, auto start,
                                                  auto add) {
  const bool in_order = batch.size() < 3 || batching_of(batch) == Plan::Batching::by_matrix;
  const auto order = in_order ? std::vector<uint64_t>() : order_by_matrix(batch);
  for (size_t part = 0; part < batch[0].signature.parts; ++part) {
    std::tuple<NodeId, size_t, size_t, size_t, bool> last{no_node, 0, 0, 0, false};
    const Signature* same_matrix =
        nullptr;  // Members with this signature go on with the last matrix.
    for (size_t at = 0; at < batch.size(); ++at) {
      const Member member = *Batch::Iterator{batch, in_order ? at : uint32_t(order[at])};
      const Plan& plan = plan_of(member);
      if (!wanted(member, plan, part)) continue;
      if (&member.signature == same_matrix) {
        add(Piece{member, plan, part, 0});
        continue;
      }
      const Operand operand = member.operand(plan.matrix_of(part));
      for (size_t index = 0; index < plan.groups.size(); ++index) {
        const Piece piece{member, plan, part, index};
        const std::tuple matrix{operand.node, operand.offset + piece.matrix_offset(), plan.inner,
                                plan.columns, plan.transposed};
        if (matrix != last) start(piece);
        last = matrix;
        add(piece);
      }
      const bool is_fixed = plan.groups.size() == 1 && member.signature.deferred_rows > 0;
      same_matrix = is_fixed ? &member.signature : nullptr;
    }
  }
}

// With `backward`, the group multiplies by the matrix's transpose. A gradient's terms add up in the
// order of the schedule anyway, so its product may sum in whichever order is fastest.
[[gnu::noinline]] Product::Group group_of(const Piece& piece, bool backward) {
  const Plan& plan = piece.plan;
  const Matrix matrix{plan.transposed != backward ? Matrix::transposed : Matrix::plain,
                      backward ? plan.columns : plan.inner, backward ? plan.inner : plan.columns,
                      piece.member.input(piece.matrix_slot()) + piece.matrix_offset(),
                      plan.transposed ? plan.inner : plan.columns};
  const Array* stored = piece.matrix_is_whole() ? piece.member.array(piece.matrix_slot()) : nullptr;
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

// Neighbouring rows whose gradients go to one place, as all of a bias's do, are summed together.
// In batches by size, a bias is `deferred` with its matrix.
void addend_gradient(Batch& batch, bool deferred) {
  const bool defers = batching_of(batch) == Plan::Batching::by_size;
  if (deferred && !defers) return;
  Sum& sum = new_command<Sum>();
  const auto add = [&](const float* term, Destination to, size_t width) {
    const bool continues = !sum.items.empty() && sum.items.back().total.data == to.data &&
                           sum.items.back().width == width;
    if (!continues) sum.items.push_back({to, width, 0});
    ++sum.items.back().count;
    sum.terms.push_back(term);
  };
  for (size_t part = 0; part < batch[0].signature.parts; ++part) {
    for (const Member member : batch) {
      const Plan& plan = plan_of(member);
      const size_t slot = plan.addend_of(part), size = member.signature.result->size;
      if (!plan.has_addend || !member.needs_gradient(slot) || !member.is_reached(part)) continue;
      if (defers && deferred != member.signature.is_shared(slot)) continue;
      const float* dy = member.gradient() + part * size;
      if (member.signature.size(slot) == size) {
        add(dy, member.destination(slot), size);
        continue;
      }
      float* to = member.accumulator(slot);
      for (const Plan::Group& group : plan.groups) {
        for (size_t row = 0; row < plan.rows; ++row, dy += plan.columns) {
          add(dy, {to + group.addend + row * plan.addend_step}, plan.columns);
        }
      }
    }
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
        by_size ? uint32_t(plan.inner * plan.columns) : signature.shared[plan.matrix_slot];
    signature.batch_key = (uint64_t(matrix) + 1) << 32 | signature.parts;
  }
  if (!signature.is_shared(plan.rows_slot) &&
      std::ranges::count(signature.shared, not_shared) == 1) {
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
        const auto& [member, plan, part, index] = piece;
        const float* x = piece.rows();
        const float* addend = plan.has_addend
                                  ? member.input(plan.addend_of(part)) + plan.groups[index].addend
                                  : nullptr;
        float* y = member.output() + piece.result_offset();
        for (size_t row = 0; row < plan.rows; ++row) {
          product.add_row(x + row * plan.inner, y + row * plan.columns,
                          addend ? addend + row * plan.addend_step : nullptr);
        }
        product.groups.back().rows += plan.rows;
      });
  submit(product, batch);
}

[[gnu::flatten]] void MatrixProduct::backward(Batch& batch) const {
  addend_gradient(batch, false);
  Product& product = new_command<Product>();
  for_each_piece(
      batch,
      [](const Member& member, const Plan& plan, size_t part) {
        return member.needs_gradient(plan.rows_slot) && member.is_reached(part);
      },
      [&](const Piece& piece) { product.groups.push_back(group_of(piece, true)); },
      [&](const Piece& piece) {
        const auto& [member, plan, part, index] = piece;
        const size_t slot = plan.rows_slot;
        const bool one_group = plan.groups.size() == 1;
        const Destination dx =
            one_group ? member.destination(slot) : Destination{member.accumulator(slot)};
        Product::Group& group = product.groups.back();
        if (!dx.overwrite) {
          // Another member may have the same operand, or a view of it that starts within a row.
          const size_t start = member.operand(slot).offset + plan.groups[index].rows;
          const bool aligned = start == 0 || plan.inner == 0 || start % plan.inner == 0;
          group.overlap = std::max(
              group.overlap, aligned ? Product::Overlap::whole_rows : Product::Overlap::partial);
        }
        const float* dy = member.gradient() + piece.result_offset();
        for (size_t row = 0; row < plan.rows; ++row) {
          float* out = dx.data + plan.groups[index].rows + row * plan.inner;
          product.add_row(dy + row * plan.columns, out, dx.overwrite ? nullptr : out);
        }
        group.rows += plan.rows;
      });
  submit(product, batch);
}

[[gnu::flatten]] void MatrixProduct::backward_deferred(Batch& batch) const {
  addend_gradient(batch, true);
  // Nothing else in backward reads a parameter's gradient, so it need not be waited for. Merged
  // matrices are all parameters.
  const bool in_background = batching_of(batch) == Plan::Batching::by_matrix &&
                             batch[0].is_parameter(plan_of(batch[0]).matrix_slot);
  Product& product = new_command<Product>();
  for_each_piece(
      batch,
      [](const Member& member, const Plan& plan, size_t part) {
        return member.needs_gradient(plan.matrix_of(part)) && member.is_reached(part);
      },
      [&](const Piece& piece) {
        const auto& [member, plan, part, index] = piece;
        const size_t slot = piece.matrix_slot();
        Destination to = in_background ? member.lent_destination(slot) : member.destination(slot);
        if (to.overwrite && !piece.matrix_is_whole()) {
          batch.device().zero(to.data, member.signature.size(slot) * sizeof(float));
          to.overwrite = false;
        }
        to = to + piece.matrix_offset();
        const size_t rows = plan.transposed ? plan.columns : plan.inner;
        const size_t columns = plan.transposed ? plan.inner : plan.columns;
        product.groups.push_back({rows, {Matrix::scattered, 0, columns}});
        product.add_result_rows(to, rows, columns);
      },
      [&](const Piece& piece) {
        const Plan& plan = piece.plan;
        const float *x = piece.rows(), *dy = piece.member.gradient() + piece.result_offset();
        for (size_t row = 0; row < plan.rows; ++row, x += plan.inner, dy += plan.columns) {
          product.left.push_back(plan.transposed ? dy : x);
          product.right_rows.push_back(plan.transposed ? x : dy);
        }
        product.groups.back().right.inner += plan.rows;
      });
  submit(product, batch, in_background);
}

}  // namespace plait

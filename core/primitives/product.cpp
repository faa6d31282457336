// Matrix products. Three shape rules share one way to run: rows times a matrix, plus an addend.
#include "base/error.h"
#include "primitives/multiplier.h"
#include "primitives/registry.h"
#include "primitives/walk.h"
#include "schedule/batch.h"

namespace plait {
namespace {

constexpr size_t addend_slot = 2;

struct Plan {
  // Where one of a node's products starts in each operand. Stacks of matrices have several.
  struct Group {
    size_t rows = 0, matrix = 0, addend = 0;
  };

  size_t rows_slot = 0, matrix_slot = 1;
  bool transposed = false;
  size_t rows = 0, inner = 0, columns = 0;
  std::vector<Group> groups = {{}};
  size_t addend_step = 0;  // Between rows.
};

class ProductBase : public Primitive {
 public:
  using Primitive::Primitive;

  void forward(Batch& batch) const final {
    const Plan& plan = batch.signature.plan<Plan>();
    const bool has_addend = batch.signature.operands.size() > addend_slot;
    Multiplier& multiplier = Multiplier::start();
    for_each_matrix(
        batch, [](size_t) { return true; },
        [&](size_t i, const Plan::Group& group, size_t at) {
          const float* x = batch.input(i, plan.rows_slot) + group.rows;
          const float* addend = has_addend ? batch.input(i, addend_slot) + group.addend : nullptr;
          for (size_t row = 0; row < plan.rows; ++row) {
            multiplier.add_row(x + row * plan.inner, batch.output(i) + at + row * plan.columns,
                               addend ? addend + row * plan.addend_step : nullptr);
          }
        },
        [&](size_t i, const Plan::Group& group) { multiply(batch, i, group, false, multiplier); });
  }

  void backward(Batch& batch) const final {
    const Plan& plan = batch.signature.plan<Plan>();
    // The addend goes first: a fresh sink for the rows is only written some time after it is taken.
    if (batch.signature.operands.size() > addend_slot) backward_addend(batch, plan);
    Multiplier& multiplier = Multiplier::start();
    for_each_matrix(
        batch, [&](size_t i) { return batch.needs_gradient(i, plan.rows_slot); },
        [&](size_t i, const Plan::Group& group, size_t at) {
          const bool simple = plan.groups.size() == 1 && (plan.rows == 1 || batch.size() == 1) &&
                              batch.is_whole(i, plan.rows_slot);
          const Sink dx = plan.groups.size() == 1 ? batch.sink(i, plan.rows_slot)
                                                  : Sink{batch.accumulator(i, plan.rows_slot)};
          if (!dx.fresh) multiplier.note_overlap(!simple);
          for (size_t row = 0; row < plan.rows; ++row) {
            float* out = dx.data + group.rows + row * plan.inner;
            multiplier.add_row(batch.gradient(i) + at + row * plan.columns, out,
                               dx.fresh ? nullptr : out);
          }
        },
        [&](size_t i, const Plan::Group& group) { multiply(batch, i, group, true, multiplier); });
  }

  // The matrix's gradient, as one product over all the rows that met it.
  void backward_deferred(Batch& batch) const final {
    const Plan& plan = batch.signature.plan<Plan>();
    const size_t slot = plan.matrix_slot;
    Multiplier& multiplier = Multiplier::start();
    for_each_matrix(
        batch, [&](size_t i) { return batch.needs_gradient(i, slot); },
        [&](size_t i, const Plan::Group& group, size_t at) {
          for (size_t row = 0; row < plan.rows; ++row) {
            const float* x = batch.input(i, plan.rows_slot) + group.rows + row * plan.inner;
            const float* dy = batch.gradient(i) + at + row * plan.columns;
            multiplier.add_outer_product(plan.transposed ? dy : x, plan.transposed ? x : dy);
          }
        },
        [&](size_t i, const Plan::Group& group) {
          const bool whole = batch.signature.size(slot) == plan.inner * plan.columns;
          const Sink sink =
              whole ? batch.sink(i, slot) : Sink{batch.accumulator(i, slot) + group.matrix};
          multiplier.sum_outer_products(plan.transposed ? plan.columns : plan.inner,
                                        plan.transposed ? plan.inner : plan.columns, sink);
        });
  }

 protected:
  static void adopt(Signature& signature, Plan plan) {
    // One column lies in memory just as one row does, and dot products suit it better.
    plan.transposed = plan.transposed || plan.columns == 1;
    const size_t rows = plan.rows * plan.groups.size();
    signature.work = 1 + rows * plan.inner * plan.columns;
    signature.gains_from_batching = signature.defers = true;
    if (signature.shared[plan.matrix_slot] != no_node) signature.deferred_rows = rows;
    if (signature.shared[plan.rows_slot] == no_node &&
        std::ranges::count(signature.shared, no_node) == 1) {
      signature.only_varying_slot = plan.rows_slot;
    }
    signature.set_plan(std::move(plan));
  }

 private:
  // Calls gather(member, group, its offset in the result) for the wanted members, and
  // finish(member, group) after each run of groups that have the same matrix.
  static void for_each_matrix(const Batch& batch, auto wanted, auto gather, auto finish) {
    const Plan& plan = batch.signature.plan<Plan>();
    const float* matrix = nullptr;
    const Plan::Group* last_group = nullptr;
    size_t last_member = 0;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (!wanted(i)) continue;
      size_t at = 0;
      for (const Plan::Group& group : plan.groups) {
        const float* next = batch.input(i, plan.matrix_slot) + group.matrix;
        if (last_group && next != matrix) finish(last_member, *last_group);
        matrix = next, last_group = &group, last_member = i;
        gather(i, group, at);
        at += plan.rows * plan.columns;
      }
    }
    if (last_group) finish(last_member, *last_group);
  }

  static void multiply(const Batch& batch, size_t i, const Plan::Group& group, bool backwards,
                       Multiplier& multiplier) {
    const Plan& plan = batch.signature.plan<Plan>();
    const Matrix matrix{plan.transposed != backwards ? Matrix::transposed : Matrix::plain,
                        backwards ? plan.columns : plan.inner,
                        backwards ? plan.inner : plan.columns,
                        batch.input(i, plan.matrix_slot) + group.matrix, nullptr};
    const bool whole = batch.signature.size(plan.matrix_slot) == plan.inner * plan.columns;
    multiplier.multiply_rows(matrix, whole ? batch.array(i, plan.matrix_slot) : nullptr);
  }

  static void backward_addend(const Batch& batch, const Plan& plan) {
    const size_t size = batch.signature.result->size;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (!batch.needs_gradient(i, addend_slot)) continue;
      const float* dy = batch.gradient(i);
      if (batch.signature.size(addend_slot) == size) {
        kernels().pour(dy, batch.sink(i, addend_slot), size);
        continue;
      }
      float* sink = batch.accumulator(i, addend_slot);
      for (const Plan::Group& group : plan.groups) {
        for (size_t row = 0; row < plan.rows; ++row, dy += plan.columns) {
          kernels().pour(dy, {sink + group.addend + row * plan.addend_step}, plan.columns);
        }
      }
    }
  }
};

// NumPy's `a @ b`.
class Matmul final : public ProductBase {
 public:
  Matmul() : ProductBase("matmul") {}

  Type infer(Signature& signature) const override {
    signature.expect(2, 2, 0);
    const Shape &a = signature.shape(0), &b = signature.shape(1);
    if (a.rank() == 0 || b.rank() == 0 || a.back() != b[b.rank() - std::min<size_t>(b.rank(), 2)]) {
      fail(Fault::value,
           "expected shapes (..., n, k) and (..., k, m), or vectors of length k, got ", a, " and ",
           b);
    }
    const Shape a_rows = a.first(a.rank() - 1);
    const auto inner = size_t(a.back());
    if (b.rank() == 1 && a.rank() > 1) {  // The vector is the row, so that a's users batch.
      adopt(signature, {1, 0, true, 1, inner, a_rows.size()});
      return a_rows;
    }
    const Shape columns = b.rank() == 1 ? Shape{} : Shape{b.back()};
    if (b.rank() <= 2) {
      adopt(signature, {0, 1, false, a_rows.size(), inner, columns.size()});
      return a_rows + columns;
    }
    const size_t a_stack_rank = a.rank() - std::min<size_t>(a.rank(), 2);
    const Shape stacks[] = {a.first(a_stack_rank), b.first(b.rank() - 2)};
    const Shape stack = broadcast(stacks), rows = a_rows.from(a_stack_rank);
    const Type result = stack + rows + columns;
    Plan plan{0, 1, false, rows.size(), inner, columns.size(), {}};
    Walk<2>(stack, {broadcast_strides(stacks[0], stack), broadcast_strides(stacks[1], stack)})
        .for_each_element([&](size_t, auto at) {
          plan.groups.push_back({at[0] * plan.rows * inner, at[1] * inner * plan.columns});
        });
    adopt(signature, std::move(plan));
    return result;
  }
};

// `x @ weight + addend`, where the addend is optional, and is one row or as large as the result.
class Affine final : public ProductBase {
 public:
  Affine() : ProductBase("affine") {}

  Type infer(Signature& signature) const override {
    signature.expect(2, 3, 0);
    const Shape &x = signature.shape(0), &weight = signature.shape(1);
    if (weight.rank() != 2) fail(Fault::value, "expected a weight matrix, got shape ", weight);
    if (x.rank() == 0 || x.back() != weight[0]) {
      fail(Fault::value, "expected an input whose last axis has length ", weight[0], ", got shape ",
           x);
    }
    const Shape rows = x.first(x.rank() - 1), row{weight[1]}, result = rows + row;
    Plan plan{0, 1, false, rows.size(), size_t(weight[0]), size_t(weight[1])};
    if (signature.operands.size() > addend_slot) {
      const Shape& addend = signature.shape(addend_slot);
      if (addend != row && addend != result) {
        fail(Fault::value, "expected a term of shape ", result, " or a bias of shape ", row,
             ", got ", addend);
      }
      plan.addend_step = addend == row ? 0 : plan.columns;
    }
    adopt(signature, std::move(plan));
    return result;
  }
};

// DyNet's `matrix * x + addend`, on column-major operands that each start with a batch axis.
class ColumnAffine final : public ProductBase {
 public:
  ColumnAffine() : ProductBase("column_affine") {}

  Type infer(Signature& signature) const override {
    signature.expect(2, 3, 0);
    const bool has_addend = signature.operands.size() > addend_slot;
    const Columns matrix(signature.shape(0)), x(signature.shape(1));
    const Columns addend =
        has_addend ? Columns(signature.shape(addend_slot)) : matrix.first_column();
    const int64_t batch = std::max({matrix.batch, x.batch, addend.batch});
    const auto stretches = [&](const Columns& operand) {
      return operand.batch == 1 || operand.batch == batch;
    };
    if (matrix.count != x.height || !stretches(matrix) || !stretches(x)) {
      fail(Fault::value, "expected dimensions (n, k) and (k, m) in batches of one size, got ",
           matrix, " and ", x);
    }
    if (addend.height != matrix.height || (addend.count != 1 && addend.count != x.count) ||
        !stretches(addend)) {
      fail(Fault::value, "expected a term that fits ", matrix, " times ", x, ", got ", addend);
    }
    const bool is_vector = signature.shape(1).rank() == 2 || (has_addend && x.count == 1);
    const Shape count = is_vector ? Shape{} : Shape{x.count};
    const Type result = Shape{batch} + count + Shape{matrix.height};
    Plan plan{1, 0, false, size_t(x.count), size_t(x.height), size_t(matrix.height), {}};
    plan.addend_step = addend.count == 1 ? 0 : plan.columns;
    for (int64_t member = 0; member < batch; ++member) {
      plan.groups.push_back({x.start(member), matrix.start(member), addend.start(member)});
    }
    adopt(signature, std::move(plan));
    return result;
  }

 private:
  struct Columns {
    explicit Columns(const Shape& shape) {
      if (shape.rank() != 2 && shape.rank() != 3) {
        fail(Fault::value, "expected vectors and matrices, got ", int(shape.rank()) - 1, " axes");
      }
      batch = shape[0], count = shape.rank() == 3 ? shape[1] : 1, height = shape.back();
    }
    Columns first_column() const { return Columns(Shape{1, height}); }
    size_t start(int64_t member) const { return batch == 1 ? 0 : size_t(member * count * height); }

    friend std::ostream& operator<<(std::ostream& out, const Columns& operand) {
      return out << '(' << Shape{operand.height, operand.count} << ", " << operand.batch << ')';
    }

    int64_t batch, count, height;
  };
};

}  // namespace

Primitives product_primitives() {
  return {std::make_shared<Matmul>(), std::make_shared<Affine>(), std::make_shared<ColumnAffine>()};
}

}  // namespace plait

// The shape rules of matrix products.
#include "base/error.h"
#include "graph/batch.h"
#include "ops/matrix_product.h"
#include "ops/registry.h"
#include "ops/tiling.h"

namespace plait {
namespace {

// No back end multiplies matrices of integers, so the host does. They wrap around, as NumPy's do.
void multiply_integers(Device& device, const Member& member) {
  const auto& plan = member.signature.plan<MatrixProduct::Plan>();
  const auto on_host = [&](size_t slot) {
    const size_t size = member.signature.size(slot);
    const auto* first = reinterpret_cast<const uint64_t*>(
        device.read(member.input<std::byte>(slot), size * sizeof(uint64_t)));
    return std::vector(first, first + size);
  };
  std::vector<uint64_t> result(member.signature.result->size);
  if (result.empty()) return;
  const std::vector<uint64_t> rows = on_host(plan.rows_slot), matrix = on_host(plan.matrix_slot);
  const size_t down = plan.transposed ? 1 : plan.columns, across = plan.transposed ? plan.inner : 1;
  uint64_t* out = result.data();
  for (const MatrixProduct::Plan::Group& group : plan.groups) {
    for (size_t i = 0; i < plan.rows; ++i, out += plan.columns) {
      for (size_t k = 0; k < plan.inner; ++k) {
        const uint64_t factor = rows[group.rows + i * plan.inner + k];
        const uint64_t* line = matrix.data() + group.matrix + k * down;
        for (size_t j = 0; factor != 0 && j < plan.columns; ++j)
          out[j] += factor * line[j * across];
      }
    }
  }
  device.upload(member.output(), result.data(), result.size() * sizeof(uint64_t));
}

// NumPy's `a @ b`, except that bools count as integers.
class Matmul final : public MatrixProduct {
 public:
  Matmul() : MatrixProduct("matmul") {}

  DType operand_dtype(size_t, DType, DType common) const override {
    return std::max(common, DType::int64);
  }

  Type infer(Signature& signature) const override {
    const Type result = MatrixProduct::infer(signature);
    if (signature.operands[0]->dtype == DType::float32) return result;
    signature.only_varying_slot.reset();  // So that no pass merges it with another.
    return {result.shape, DType::int64};
  }

  void forward(Batch& batch) const override {
    if (batch[0].signature.result->dtype == DType::float32) return MatrixProduct::forward(batch);
    for (const Member member : batch) multiply_integers(batch.device(), member);
  }

  bool reads_narrow(size_t slot, std::span<const int64_t> attributes,
                    std::span<const Type* const> operands) const override {
    if (attributes[merged] > 0) return true;  // Each of the merged products did.
    return operands.size() == 2 && (slot == 1 || operands[1]->shape.rank() == 1);
  }

  std::shared_ptr<const Primitive> absorbing(const Signature& producer,
                                             const Type& first) const override {
    const Shape &shape = producer.result->shape, &a = first.shape;
    if (producer.primitive->name != "strided" || shape.rank() != 2) return nullptr;
    const int64_t transposing[] = {0, shape[0], shape[1], 1, shape[0]};
    const bool fits = std::ranges::equal(producer.attributes, transposing) &&
                      producer.shape(0) == Shape{shape[1], shape[0]} && a.rank() > 0 &&
                      a.back() == shape[0] && producer.result->dtype == DType::float32;
    return fits ? find_primitive("matmul_transposed") : nullptr;
  }

  Type plan_one(Signature& signature, size_t operands) const override {
    if (operands != 2) signature.expect_operands(2, 2);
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
    const Shape stack = broadcast(stacks[0], stacks[1]), rows = a_rows.from(a_stack_rank);
    const Type result = stack + rows + columns;
    Plan plan{0, 1, false, rows.size(), inner, columns.size(), {}};
    const Strides strides[] = {broadcast_strides(stacks[0], stack),
                               broadcast_strides(stacks[1], stack)};
    for (size_t group = 0, count = stack.size(); group < count; ++group) {
      size_t in_a = 0, in_b = 0;
      for (size_t axis = stack.rank(), rest = group; axis-- > 0; rest /= stack[axis]) {
        in_a += rest % stack[axis] * strides[0][axis];
        in_b += rest % stack[axis] * strides[1][axis];
      }
      plan.groups.push_back({in_a * plan.rows * inner, in_b * inner * plan.columns});
    }
    adopt(signature, std::move(plan));
    return result;
  }
};

// `x @ matrix.T`, which reads the matrix as it lies.
class MatmulTransposed final : public MatrixProduct {
 public:
  MatmulTransposed() : MatrixProduct("matmul_transposed") {}

  bool reads_narrow(size_t slot, std::span<const int64_t>,
                    std::span<const Type* const>) const override {
    return slot > 0;
  }

  Type plan_one(Signature& signature, size_t operands) const override {
    if (operands != 2) signature.expect_operands(2, 2);
    const Shape &x = signature.shape(0), &matrix = signature.shape(1);
    if (x.rank() == 0 || matrix.rank() != 2 || x.back() != matrix[1]) {
      fail(Fault::value, "expected shapes (..., k) and (m, k), got ", x, " and ", matrix);
    }
    const Shape rows = x.first(x.rank() - 1);
    adopt(signature, {0, 1, true, rows.size(), size_t(matrix[1]), size_t(matrix[0])});
    return rows + Shape{matrix[0]};
  }
};

// `x @ weight + addend`, where the addend is optional, and is one row or as large as the result.
class Affine : public MatrixProduct {
 public:
  explicit Affine(std::string name = "affine") : MatrixProduct(std::move(name)) {}

  bool reads_narrow(size_t slot, std::span<const int64_t> attributes,
                    std::span<const Type* const>) const override {
    return slot == 1 || attributes[merged] > 0;
  }

  Type plan_one(Signature& signature, size_t operands) const override {
    const Shape &x = signature.shape(0), &weight = signature.shape(1);
    if (weight.rank() != 2) fail(Fault::value, "expected a weight matrix, got shape ", weight);
    if (x.rank() == 0 || x.back() != weight[0]) {
      fail(Fault::value, "expected an input whose last axis has length ", weight[0], ", got shape ",
           x);
    }
    const Shape rows = x.first(x.rank() - 1), row{weight[1]}, result = rows + row;
    Plan plan{0, 1, false, rows.size(), size_t(weight[0]), size_t(weight[1])};
    if (operands > addend_slot) {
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

// An adapter's product. It runs before any large one, which so gathers the rows of all adapters.
class ThinAffine final : public Affine {
 public:
  ThinAffine() : Affine("thin_affine") {}

  Type infer(Signature& signature) const override {
    const Type result = Affine::infer(signature);
    signature.gain = Signature::Gain::some;
    return result;
  }
};

// DyNet's `matrix * x + addend`, on column-major operands that each start with a batch axis.
class ColumnAffine final : public MatrixProduct {
 public:
  ColumnAffine() : MatrixProduct("column_affine") {}

  Type plan_one(Signature& signature, size_t operands) const override {
    const bool has_addend = operands > addend_slot;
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
    const bool addend_is_one_row = addend.batch == 1 && addend.count == 1;
    const bool addend_is_whole = addend.batch == batch && addend.count == x.count;
    if (matrix.batch == 1 && x.batch == batch && (addend_is_one_row || addend_is_whole)) {
      // The members' columns lie end to end, and so make one product.
      plan.rows *= size_t(batch);
      plan.groups.emplace_back();
      plan.addend_step = addend_is_one_row ? 0 : plan.columns;
    } else {
      for (int64_t member = 0; member < batch; ++member) {
        plan.groups.push_back({x.start(member), matrix.start(member), addend.start(member)});
      }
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
  return {std::make_shared<Matmul>(), std::make_shared<MatmulTransposed>(),
          std::make_shared<Affine>(), std::make_shared<ThinAffine>(),
          std::make_shared<ColumnAffine>()};
}

}  // namespace plait

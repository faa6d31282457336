// Making one tensor from any number of them.
#include "base/error.h"
#include "primitives/registry.h"
#include "schedule/batch.h"

namespace plait {
namespace {

void expect_same_shapes(const Signature& signature) {
  for (size_t slot = 1; slot < signature.operands.size(); ++slot) {
    if (signature.shape(slot) == signature.shape(0)) continue;
    fail(Fault::value, "expected tensors of one shape, got ", signature.shape(0),
         " at position 0 and ", signature.shape(slot), " at position ", slot);
  }
}

class AddN final : public Primitive {
 public:
  AddN() : Primitive("add_n") {}

  Type infer(Signature& signature) const override {
    signature.expect(1, SIZE_MAX, 0);
    expect_same_shapes(signature);
    signature.work = 8 * signature.operands.size() * signature.size(0);
    return signature.shape(0);
  }

  void forward(Batch& batch) const override {
    const size_t size = batch.signature.size(0), count = batch.signature.operands.size();
    for (size_t i = 0; i < batch.size(); ++i) {
      if (size == 1) {
        double loss = 0;  // There may be millions of terms.
        for (size_t slot = 0; slot < count; ++slot) loss += *batch.input(i, slot);
        *batch.output(i) = float(loss);
        continue;
      }
      for (size_t slot = 0; slot < count; ++slot) {
        kernels().pour(batch.input(i, slot), {batch.output(i), slot == 0}, size);
      }
    }
  }

  void backward(Batch& batch) const override {
    for (size_t i = 0; i < batch.size(); ++i) {
      for (size_t slot = 0; slot < batch.signature.operands.size(); ++slot) {
        const Sink sink = batch.sink(i, slot);
        if (sink.data) kernels().pour(batch.gradient(i), sink, batch.signature.size(0));
      }
    }
  }
};

// Joins along the axis that is its attribute: one that the operands have, or a new one.
class Join final : public Primitive {
 public:
  Join(std::string name, bool new_axis) : Primitive(std::move(name)), new_axis_(new_axis) {}

  DType operand_dtype(size_t, DType, DType common) const override { return common; }

  Type infer(Signature& signature) const override {
    signature.expect(1, SIZE_MAX, 1);
    const Shape& first = signature.shape(0);
    const size_t axis = first.axis(signature.attributes[0], new_axis_);
    if (new_axis_) expect_same_shapes(signature);
    const Shape before = first.first(axis), after = first.from(axis + !new_axis_);
    const int64_t length =
        new_axis_ ? int64_t(signature.operands.size()) : joined_length(signature, axis);
    signature.set_plan(before.size());
    return {before + Shape{length} + after, signature.operands[0]->dtype};
  }

  void forward(Batch& batch) const override {
    const size_t item = item_size(batch.signature.result->dtype);
    for_each_operand(batch, [&](size_t i, size_t slot, Piece piece) {
      const std::byte* x = batch.input<std::byte>(i, slot);
      for (size_t row = 0; row < piece.rows; ++row) {
        std::memcpy(batch.output<std::byte>(i) + (piece.start + row * piece.stride) * item,
                    x + row * piece.width * item, piece.width * item);
      }
    });
  }

  void backward(Batch& batch) const override {
    for_each_operand(batch, [&](size_t i, size_t slot, Piece piece) {
      const Sink sink = batch.sink(i, slot);
      for (size_t row = 0; sink.data && row < piece.rows; ++row) {
        kernels().pour(batch.gradient(i) + piece.start + row * piece.stride,
                       {sink.data + row * piece.width, sink.fresh}, piece.width);
      }
    });
  }

 private:
  // Where an operand's rows lie in the result.
  struct Piece {
    size_t rows, width, start, stride;
  };

  static int64_t joined_length(const Signature& signature, size_t axis) {
    const Shape& first = signature.shape(0);
    int64_t length = 0;
    for (size_t slot = 0; slot < signature.operands.size(); ++slot) {
      const Shape& shape = signature.shape(slot);
      if (shape.rank() != first.rank() || shape.first(axis) != first.first(axis) ||
          shape.from(axis + 1) != first.from(axis + 1)) {
        fail(Fault::value, "expected shapes that differ only on axis ", axis, ", got ", first,
             " at position 0 and ", shape, " at position ", slot);
      }
      length += shape[axis];
    }
    return length;
  }

  static void for_each_operand(const Batch& batch, auto visit) {
    const Signature& signature = batch.signature;
    const size_t rows = signature.plan<size_t>();
    const auto per_row = [&](size_t size) { return rows <= 1 ? size : size / rows; };
    for (size_t i = 0; i < batch.size(); ++i) {
      for (size_t slot = 0, start = 0; slot < signature.operands.size(); ++slot) {
        const size_t width = per_row(signature.size(slot));
        visit(i, slot, Piece{rows, width, start, per_row(signature.result->size)});
        start += width;
      }
    }
  }

  bool new_axis_;
};

}  // namespace

Primitives joining_primitives() {
  return {std::make_shared<AddN>(), std::make_shared<Join>("concat", false),
          std::make_shared<Join>("stack", true)};
}

}  // namespace plait

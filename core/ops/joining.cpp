// Making one tensor from any number of them.
#include "base/error.h"
#include "graph/batch.h"
#include "ops/registry.h"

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

  DType operand_dtype(size_t, DType, DType common) const override {
    return std::max(common, DType::int64);
  }

  Type infer(Signature& signature) const override {
    signature.expect_operands(1, SIZE_MAX);
    expect_same_shapes(signature);
    signature.work = 8 * signature.operands.size() * signature.size(0);
    return {signature.shape(0), signature.operands[0]->dtype};
  }

  [[gnu::flatten]] void forward(Batch& batch) const override {
    if (batch[0].signature.result->dtype == DType::int64) return add_integers(batch);
    Sum& sum = new_command<Sum>();
    for (const Member member : batch) {
      const size_t count = member.signature.operands.size();
      sum.items.push_back({{member.output(), true}, member.signature.size(0), count});
      for (size_t slot = 0; slot < count; ++slot) sum.terms.push_back(member.input(slot));
    }
    batch.device().submit(sum);
  }

  [[gnu::flatten]] void backward(Batch& batch) const override {
    Copy& copy = new_command<Copy>();
    for (const Member member : batch) {
      for (size_t slot = 0; slot < member.signature.operands.size(); ++slot) {
        copy.add_run(member.gradient(), member.destination(slot), member.signature.size(0));
      }
    }
    batch.device().submit(copy);
  }

 private:
  // A Sum takes only floats, so the terms are stacked and reduced.
  [[gnu::noinline]] static void add_integers(Batch& batch) {
    Copy& copy = new_command<Copy>();
    Reduce& reduce = new_command<Reduce>();
    reduce.kind = Reduce::Kind::sum, reduce.dtype = copy.dtype = DType::int64;
    for (const Member member : batch) {
      const size_t count = member.signature.operands.size(), size = member.signature.size(0);
      const size_t bytes = size * sizeof(int64_t);
      auto* terms = reinterpret_cast<std::byte*>(batch.temporary(count * bytes / sizeof(float)));
      for (size_t slot = 0; slot < count; ++slot) {
        copy.add_run(member.input<std::byte>(slot), terms + slot * bytes, size);
      }
      reduce.items.push_back({terms, member.output<std::byte>(), {1, count, size}});
    }
    batch.device().submit(copy);
    batch.device().submit(reduce);
  }
};

// Joins along an axis: one that the operands have, or a new one.
class Join final : public Primitive {
 public:
  Join(std::string name, bool new_axis)
      : Primitive(std::move(name), {"axis"}), new_axis_(new_axis) {}

  DType operand_dtype(size_t, DType, DType common) const override { return common; }

  Type infer(Signature& signature) const override {
    signature.expect_operands(1, SIZE_MAX);
    const Shape& first = signature.shape(0);
    const size_t axis = first.axis(signature.attributes[0], new_axis_);
    if (new_axis_) expect_same_shapes(signature);
    const Shape before = first.first(axis), after = first.from(axis + !new_axis_);
    const int64_t length =
        new_axis_ ? int64_t(signature.operands.size()) : joined_length(signature, axis);
    signature.set_plan(before.size());
    return {before + Shape{length} + after, signature.operands[0]->dtype};
  }

  [[gnu::flatten]] void forward(Batch& batch) const override {
    Copy& copy = new_command<Copy>();
    copy.dtype = batch[0].signature.result->dtype;
    for_each_operand(batch, [&](const Member& member, size_t slot, Piece piece) {
      std::byte* to = member.output<std::byte>() + piece.start * item_size(copy.dtype);
      copy.blocks.push_back({member.input<std::byte>(slot),
                             to,
                             piece.rows,
                             piece.width,
                             {piece.width, 1},
                             {piece.stride, 1},
                             false});
    });
    batch.device().submit(copy);
  }

  [[gnu::flatten]] void backward(Batch& batch) const override {
    Copy& copy = new_command<Copy>();
    for_each_operand(batch, [&](const Member& member, size_t slot, Piece piece) {
      const Destination to = member.destination(slot);
      if (!to.data) return;
      copy.blocks.push_back({reinterpret_cast<const std::byte*>(member.gradient() + piece.start),
                             reinterpret_cast<std::byte*>(to.data),
                             piece.rows,
                             piece.width,
                             {piece.stride, 1},
                             {piece.width, 1},
                             !to.overwrite});
    });
    batch.device().submit(copy);
  }

 private:
  // Where an operand's rows lie in the result.
  struct Piece {
    uint32_t rows, width, start, stride;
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
    for (const Member member : batch) {
      const Signature& signature = member.signature;
      const auto rows = uint32_t(signature.plan<size_t>());
      const auto per_row = [&](uint32_t size) { return rows <= 1 ? size : size / rows; };
      for (uint32_t slot = 0, start = 0; slot < signature.operands.size(); ++slot) {
        const uint32_t width = per_row(signature.size(slot));
        visit(member, slot, Piece{rows, width, start, per_row(signature.result->size)});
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

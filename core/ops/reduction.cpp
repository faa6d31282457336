// Reducing one axis.
#include <cmath>

#include "base/error.h"
#include "graph/batch.h"
#include "ops/registry.h"
#include "ops/tiling.h"

namespace plait {
namespace {

// Of the operand, and of the result repeated along the axis.
Tiling repeating(AxisExtents extents) {
  const int64_t outer = extents.outer, length = extents.length, inner = extents.inner;
  const Strides strides[] = {{length * inner, inner, 1}, {inner, 0, 1}};
  return Tiling({outer, length, inner}, strides);
}

class Reduction : public Primitive {
 public:
  using Kind = Reduce::Kind;
  // With `flatten`, it takes the operand for a vector, and spares a parameter the copy that a
  // reshape would make.
  enum Attribute { axis, keep_axis, flatten };

  Reduction(std::string name, Kind kind)
      : Primitive(std::move(name), {"axis", "keep_axis", "flatten"}), kind_(kind) {}

  DType operand_dtype(size_t, DType given, DType) const override {
    if (kind_ == Kind::norm) return DType::float32;
    return kind_ == Kind::sum ? std::max(given, DType::int64) : given;
  }

  Type infer(Signature& signature) const override {
    signature.expect_operands(1, 1);
    const Shape shape =
        signature.attributes[flatten] ? Shape{int64_t(signature.size(0))} : signature.shape(0);
    const size_t at = shape.axis(signature.attributes[axis]);
    if (shape[at] == 0 && kind_ != Kind::sum && kind_ != Kind::norm) {
      fail(Fault::value, "expected an axis with elements, got shape ", shape);
    }
    signature.set_plan(Plan{extents_around(shape, at)});
    const Shape left = signature.attributes[keep_axis] ? Shape{1} : Shape{};
    const bool gives_position = kind_ == Kind::argmax || kind_ == Kind::argmin;
    return {shape.first(at) + left + shape.from(at + 1),
            gives_position ? DType::int64 : signature.operands[0]->dtype};
  }

  void forward(Batch& batch) const override {
    Reduce& command = new_reduction(batch);
    for (const Member member : batch) {
      command.items.push_back({member.input<std::byte>(0), member.output<std::byte>(),
                               member.signature.plan<Plan>().extents});
    }
    batch.device().submit(command);
  }

  void backward(Batch& batch) const override {
    if (kind_ == Kind::sum) return repeat_gradient(batch);
    Reduce& command = new_reduction(batch);
    for (const Member member : batch) {
      command.items.push_back({member.input<std::byte>(0),
                               reinterpret_cast<std::byte*>(member.accumulator(0)),
                               member.signature.plan<Plan>().extents, member.gradient()});
    }
    batch.device().submit(command);
  }

 protected:
  struct Plan {
    AxisExtents extents;
    Tiling tiling = repeating(extents);
  };

 private:
  Reduce& new_reduction(const Batch& batch) const {
    Reduce& command = new_command<Reduce>();
    command.kind = kind_, command.dtype = batch[0].signature.operands[0]->dtype;
    return command;
  }

  static void repeat_gradient(Batch& batch) {
    Copy& copy = new_command<Copy>();
    for (const Member member : batch) {
      const Destination to = member.destination(0);
      member.signature.plan<Plan>().tiling.add_copy(copy, member.gradient(), 1, to.data, 0,
                                                    !to.overwrite);
    }
    batch.device().submit(copy);
  }

  Kind kind_;
};

// An argmax that fails where there is nothing to choose. `complaint` says how that comes about.
class Choice final : public Reduction {
 public:
  Choice(std::string name, const char* complaint)
      : Reduction(std::move(name), Kind::argmax), complaint_(complaint) {}

  DType operand_dtype(size_t, DType, DType) const override { return DType::float32; }

  void forward(Batch& batch) const override {
    size_t count = 0;
    for (const Member member : batch) count += member.signature.result->size;
    if (count == 0) return;
    float *const best = batch.temporary(count), *next = best;
    Reduce& command = new_command<Reduce>();
    command.kind = Kind::max, command.dtype = DType::float32;
    for (const Member member : batch) {
      command.items.push_back({member.input<std::byte>(0), reinterpret_cast<std::byte*>(next),
                               member.signature.plan<Plan>().extents});
      next += member.signature.result->size;
    }
    batch.device().submit(command);
    const auto* scores =
        reinterpret_cast<const float*>(batch.device().read(best, count * sizeof(float)));
    if (!std::all_of(scores, scores + count, [](float score) { return std::isfinite(score); })) {
      fail(Fault::value, complaint_);
    }
    Reduction::forward(batch);
  }

 private:
  const char* complaint_;
};

}  // namespace

Primitives reduction_primitives() {
  using enum Reduce::Kind;
  return {
      std::make_shared<Reduction>("sum", sum),
      std::make_shared<Reduction>("max", max),
      std::make_shared<Reduction>("min", min),
      std::make_shared<Reduction>("argmax", argmax),
      std::make_shared<Reduction>("argmin", argmin),
      std::make_shared<Reduction>("norm", norm),
      std::make_shared<Choice>("categorical",
                               "expected a class that can be drawn, got a row of scores that "
                               "has NaN or plus infinity, or is all minus infinity"),
      std::make_shared<Choice>("decode",
                               "expected a path with a finite score, got none: the scores have "
                               "NaN or plus infinity, or they and `allowed` rule out every path")};
}

}  // namespace plait

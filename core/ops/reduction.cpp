// Reducing one axis.
#include "base/error.h"
#include "graph/batch.h"
#include "ops/registry.h"
#include "ops/tiling.h"

namespace plait {
namespace {

class Reduction final : public Primitive {
 public:
  using Kind = Reduce::Kind;
  enum Attribute { axis, keep_axis };

  Reduction(std::string name, Kind kind)
      : Primitive(std::move(name), {"axis", "keep_axis"}), kind_(kind) {}

  DType operand_dtype(size_t, DType given, DType) const override {
    return kind_ == Kind::sum ? std::max(given, DType::int64) : given;
  }

  Type infer(Signature& signature) const override {
    signature.expect_operands(1, 1);
    const Shape& shape = signature.shape(0);
    const size_t at = shape.axis(signature.attributes[axis]);
    if (shape[at] == 0 && kind_ != Kind::sum) {
      fail(Fault::value, "expected an axis with elements, got shape ", shape);
    }
    signature.set_plan(extents_around(shape, at));
    const Shape left = signature.attributes[keep_axis] ? Shape{1} : Shape{};
    const bool gives_position = kind_ == Kind::argmax || kind_ == Kind::argmin;
    return {shape.first(at) + left + shape.from(at + 1),
            gives_position ? DType::int64 : signature.operands[0]->dtype};
  }

  void forward(Batch& batch) const override {
    Reduce& command = new_reduction(batch);
    for (const Member member : batch) {
      command.items.push_back({member.input<std::byte>(0), member.output<std::byte>(),
                               member.signature.plan<AxisExtents>()});
    }
    batch.device().submit(command);
  }

  void backward(Batch& batch) const override {
    if (kind_ == Kind::sum) return repeat_gradient(batch);
    Reduce& command = new_reduction(batch);
    for (const Member member : batch) {
      command.items.push_back({member.input<std::byte>(0),
                               reinterpret_cast<std::byte*>(member.accumulator(0)),
                               member.signature.plan<AxisExtents>(), member.gradient()});
    }
    batch.device().submit(command);
  }

 private:
  Reduce& new_reduction(const Batch& batch) const {
    Reduce& command = new_command<Reduce>();
    command.kind = kind_, command.dtype = batch[0].signature.operands[0]->dtype;
    return command;
  }

  static void repeat_gradient(Batch& batch) {
    Copy& copy = new_command<Copy>();
    for (const Member member : batch) {
      const AxisExtents extents = member.signature.plan<AxisExtents>();
      const int64_t outer = extents.outer, length = extents.length, inner = extents.inner;
      const Strides strides[] = {{length * inner, inner, 1}, {inner, 0, 1}};
      const Destination to = member.destination(0);
      Tiling({outer, length, inner}, strides)
          .add_copy(copy, member.gradient(), 1, to.data, 0, !to.overwrite);
    }
    batch.device().submit(copy);
  }

  Kind kind_;
};

}  // namespace

Primitives reduction_primitives() {
  using enum Reduce::Kind;
  return {std::make_shared<Reduction>("sum", sum), std::make_shared<Reduction>("max", max),
          std::make_shared<Reduction>("min", min), std::make_shared<Reduction>("argmax", argmax),
          std::make_shared<Reduction>("argmin", argmin)};
}

}  // namespace plait

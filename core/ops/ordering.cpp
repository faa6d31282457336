// Sorting along an axis, and running sums.
#include "base/error.h"
#include "graph/batch.h"
#include "ops/registry.h"
#include "ops/tiling.h"

namespace plait {
namespace {

// The positions of the first `count` elements in sorted order.
class Argsort final : public Primitive {
 public:
  enum Attribute { axis, count, descending };

  Argsort() : Primitive("argsort", {"axis", "count", "descending"}) {}

  DType operand_dtype(size_t, DType given, DType) const override { return given; }

  Type infer(Signature& signature) const override {
    signature.expect_operands(1, 1);
    const Shape& shape = signature.shape(0);
    const size_t at = shape.axis(signature.attributes[axis]);
    const int64_t wanted = signature.attributes[count];
    if (wanted < 0 || wanted > shape[at]) {
      fail(Fault::value, "expected a count from 0 to ", shape[at], " for axis ", at, " of shape ",
           shape, ", got ", wanted);
    }
    signature.set_plan(extents_around(shape, at));
    signature.work = 256 * signature.size(0);
    return {shape.first(at) + Shape{wanted} + shape.from(at + 1), DType::int64};
  }

  void forward(Batch& batch) const override {
    Sort& command = new_command<Sort>();
    command.dtype = batch[0].signature.operands[0]->dtype;
    for (const Member member : batch) {
      const Signature& signature = member.signature;
      command.items.push_back({member.input<std::byte>(0), member.output<int64_t>(),
                               signature.plan<AxisExtents>(), size_t(signature.attributes[count]),
                               signature.attributes[descending] != 0});
    }
    batch.device().submit(command);
  }
};

class Cumsum final : public Primitive {
 public:
  Cumsum() : Primitive("cumsum", {"axis"}) {}

  DType operand_dtype(size_t, DType given, DType) const override {
    return std::max(given, DType::int64);
  }

  Type infer(Signature& signature) const override {
    signature.expect_operands(1, 1);
    const Shape& shape = signature.shape(0);
    signature.set_plan(extents_around(shape, shape.axis(signature.attributes[0])));
    return {shape, signature.operands[0]->dtype};
  }

  void forward(Batch& batch) const override {
    Scan& command = new_command<Scan>();
    command.dtype = batch[0].signature.result->dtype;
    for (const Member member : batch) {
      command.items.push_back({member.input<std::byte>(0), member.output<std::byte>(),
                               member.signature.plan<AxisExtents>()});
    }
    batch.device().submit(command);
  }

  // An element's gradient is the sum of those from its own position to the end.
  void backward(Batch& batch) const override {
    Scan& command = new_command<Scan>();
    command.reverse = true;
    for (const Member member : batch) {
      const Destination to = member.destination(0);
      command.items.push_back({reinterpret_cast<const std::byte*>(member.gradient()),
                               reinterpret_cast<std::byte*>(to.data),
                               member.signature.plan<AxisExtents>(), !to.overwrite});
    }
    batch.device().submit(command);
  }
};

}  // namespace

Primitives ordering_primitives() {
  return {std::make_shared<Argsort>(), std::make_shared<Cumsum>()};
}

}  // namespace plait

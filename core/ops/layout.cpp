// Moving elements without changing them.
#include "base/error.h"
#include "graph/batch.h"
#include "ops/registry.h"
#include "ops/tiling.h"

namespace plait {
namespace {

class Rearrangement : public Primitive {
 public:
  using Primitive::Primitive;
  DType operand_dtype(size_t, DType given, DType) const override { return given; }
};

// One of the new lengths may be -1. It is always a view.
class Reshape final : public Rearrangement {
 public:
  Reshape() : Rearrangement("reshape", {"*shape"}) {}

  Type infer(Signature& signature) const override {
    signature.expect_operands(1, 1);
    std::vector<int64_t> lengths = signature.attributes;
    const auto refuse = [&] {
      fail(Fault::value, "expected a shape with the ", signature.size(0), " elements of ",
           signature.shape(0), ", got ", Shape(signature.attributes));
    };
    if (std::ranges::count(lengths, -1) > 1) refuse();
    if (const auto unknown = std::ranges::find(lengths, -1); unknown != lengths.end()) {
      *unknown = 1;
      const size_t known = Shape(lengths).size();
      if (known == 0) refuse();
      *unknown = int64_t(signature.size(0) / known);
    }
    if (Shape(lengths).size() != signature.size(0)) refuse();
    signature.view = {0, 0};
    return {Shape(lengths), signature.operands[0]->dtype};
  }

  void forward(Batch&) const override {}
};

// Slices, transposes and broadcasts. Its plan is a Tiling of the result and the operand.
class Strided final : public Rearrangement {
 public:
  Strided() : Rearrangement("strided", {"*offset_shape_strides"}) {}

  Type infer(Signature& signature) const override {
    const std::span<const int64_t> attributes = signature.attributes;
    const size_t rank = attributes.size() / 2;
    signature.expect_operands(1, 1);
    if (attributes.size() % 2 == 0) fail(Fault::type, "expected an offset, lengths and strides");
    const Type result(Shape(attributes.subspan(1, rank)), signature.operands[0]->dtype);
    Strides strides{};
    if (result.size > 0) {
      std::ranges::copy(attributes.last(rank), strides.begin());
      check_reach(attributes[0], result.shape, strides, signature.size(0));
    }
    const Strides both[] = {broadcast_strides(result.shape, result.shape), strides};
    Tiling tiling(result.shape, both);
    tiling.starts[1] = attributes[0];
    if (result.size <= 1 || (tiling.is_one_run() && tiling.columns.strides[1] == 1)) {
      signature.view = {result.size == 0 ? 0 : size_t(attributes[0]), 0};
    }
    signature.set_plan(tiling);
    return result;
  }

  void forward(Batch& batch) const override {
    Copy& copy = new_command<Copy>();
    copy.dtype = batch[0].signature.result->dtype;
    for (const Member member : batch) {
      member.signature.plan<Tiling>().add_copy(copy, member.input(0), 1, member.output(), 0, false);
    }
    batch.device().submit(copy);
  }

  void backward(Batch& batch) const override {
    Copy& copy = new_command<Copy>();
    for (const Member member : batch) {
      member.signature.plan<Tiling>().add_copy(copy, member.gradient(), 0, member.accumulator(0), 1,
                                               true);
    }
    batch.device().submit(copy);
  }

 private:
  static void check_reach(int64_t offset, const Shape& shape, const Strides& strides, size_t size) {
    double lowest = double(offset), highest = lowest;  // Exact in range, and cannot overflow.
    for (size_t axis = 0; axis < shape.rank(); ++axis) {
      (strides[axis] < 0 ? lowest : highest) += double(strides[axis]) * double(shape[axis] - 1);
    }
    if (lowest < 0 || highest >= double(size)) {
      fail(Fault::index, "expected elements among the ", size, " that there are");
    }
  }
};

}  // namespace

Primitives layout_primitives() {
  return {std::make_shared<Reshape>(), std::make_shared<Strided>()};
}

}  // namespace plait

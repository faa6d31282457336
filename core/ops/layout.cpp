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

// Slices, transposes and broadcasts.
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
    signature.set_plan(Plan{std::move(tiling),
                            result.size == signature.size(0) && is_dense(result.shape, strides)});
    return result;
  }

  void forward(Batch& batch) const override {
    Copy& copy = new_command<Copy>();
    copy.dtype = batch[0].signature.result->dtype;
    for (const Member member : batch) {
      member.signature.plan<Plan>().tiling.add_copy(copy, member.input(0), 1, member.output(), 0,
                                                    false);
    }
    batch.device().submit(copy);
  }

  void backward(Batch& batch) const override {
    Copy& copy = new_command<Copy>();
    for (const Member member : batch) {
      const auto& [tiling, is_permutation] = member.signature.plan<Plan>();
      const Destination to =
          is_permutation ? member.destination(0) : Destination{member.accumulator(0)};
      tiling.add_copy(copy, member.gradient(), 0, to.data, 1, !to.overwrite);
    }
    batch.device().submit(copy);
  }

 private:
  struct Plan {
    Tiling tiling;        // Of the result and the operand.
    bool is_permutation;  // Whether it reads each of the operand's elements just once.
  };

  // Whether the strides step through a run of elements, in some order, with no gap and no repeat.
  static bool is_dense(const Shape& shape, const Strides& strides) {
    for (int64_t covered = 1; covered < int64_t(shape.size());) {
      size_t axis = 0;
      while (axis < shape.rank() && (shape[axis] == 1 || std::abs(strides[axis]) != covered))
        ++axis;
      if (axis == shape.rank()) return false;
      covered *= shape[axis];
    }
    return true;
  }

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

// Its second operand is the number that it adds, which gets no gradient.
class Pad final : public Primitive {
 public:
  Pad() : Primitive("pad", {"*before_after"}) {}

  DType operand_dtype(size_t, DType, DType common) const override { return common; }

  Type infer(Signature& signature) const override {
    signature.expect_operands(2, 2);
    const Shape& shape = signature.shape(0);
    const std::span<const int64_t> widths = signature.attributes;
    const auto is_width = [](int64_t width) { return size_t(width) <= Shape::max_size; };
    if (widths.size() != 2 * shape.rank() || !std::ranges::all_of(widths, is_width) ||
        signature.size(1) != 1) {
      fail(Fault::value, "expected one number to add, and two widths from 0 to ", Shape::max_size,
           " for each axis of shape ", shape);
    }
    Shape padded;
    for (size_t axis = 0; axis < shape.rank(); ++axis) {
      padded = padded + Shape{widths[2 * axis] + shape[axis] + widths[2 * axis + 1]};
    }
    const Type result(padded, signature.operands[0]->dtype);
    const Strides strides = broadcast_strides(padded, padded);
    Plan plan;
    int64_t corner = 0;
    const auto add_part = [&](const Shape& part, int64_t start, const Strides& source) {
      const Strides both[] = {strides, source};
      plan.emplace_back(part, both).starts[0] = part.size() > 0 ? start : 0;
    };
    for (size_t axis = 0; axis < shape.rank(); ++axis) {
      const int64_t before = widths[2 * axis], after = widths[2 * axis + 1];
      for (const auto& [start, width] :
           {std::pair(int64_t{0}, before), {before + shape[axis], after}}) {
        const Shape margin = shape.first(axis) + Shape{width} + padded.from(axis + 1);
        if (width > 0) add_part(margin, corner + start * strides[axis], {});
      }
      corner += before * strides[axis];
    }
    add_part(shape, corner, broadcast_strides(shape, shape));
    signature.set_plan(std::move(plan));
    return result;
  }

  void forward(Batch& batch) const override {
    Copy& copy = new_command<Copy>();
    copy.dtype = batch[0].signature.result->dtype;
    for (const Member member : batch) {
      const Plan& plan = member.signature.plan<Plan>();
      const void* fill = member.input(1);
      for (const Tiling& part : plan) {
        part.add_copy(copy, &part == &plan.back() ? member.input(0) : fill, 1, member.output(), 0,
                      false);
      }
    }
    batch.device().submit(copy);
  }

  void backward(Batch& batch) const override {
    Copy& copy = new_command<Copy>();
    for (const Member member : batch) {
      const Destination to = member.destination(0);
      if (!to.data) continue;
      member.signature.plan<Plan>().back().add_copy(copy, member.gradient(), 0, to.data, 1,
                                                    !to.overwrite);
    }
    batch.device().submit(copy);
  }

 private:
  // The margins and last the middle, each as a tiling of the result and of what is copied there.
  using Plan = std::vector<Tiling>;
};

}  // namespace

Primitives layout_primitives() {
  return {std::make_shared<Reshape>(), std::make_shared<Strided>(), std::make_shared<Pad>()};
}

}  // namespace plait

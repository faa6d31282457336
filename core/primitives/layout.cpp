// Moving elements without changing them.
#include "base/error.h"
#include "primitives/registry.h"
#include "primitives/walk.h"
#include "schedule/batch.h"

namespace plait {
namespace {

class Mover : public Primitive {
 public:
  using Primitive::Primitive;
  DType operand_dtype(size_t, DType given, DType) const override { return given; }
};

// Its attributes are the new lengths, of which one may be -1. It is always a view.
class Reshape final : public Mover {
 public:
  Reshape() : Mover("reshape") {}

  Type infer(Signature& signature) const override {
    signature.expect(1, 1, signature.attributes.size());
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

// Slices, transposes and broadcasts. Its attributes are an offset, the lengths and the strides.
class Strided final : public Mover {
 public:
  Strided() : Mover("strided") {}

  Type infer(Signature& signature) const override {
    const std::span<const int64_t> attributes = signature.attributes;
    const size_t rank = attributes.size() / 2;
    signature.expect(1, 1, 2 * rank + 1);
    const Type result(Shape(attributes.subspan(1, rank)), signature.operands[0]->dtype);
    Strides strides{};
    if (result.size > 0) {
      std::ranges::copy(attributes.last(rank), strides.begin());
      check_reach(attributes[0], result.shape, strides, signature.size(0));
    }
    const Walk<1> walk(result.shape, {strides});
    if (result.size <= 1 || (walk.is_one_run() && walk.step(0) == 1)) {
      signature.view = {result.size == 0 ? 0 : size_t(attributes[0]), 0};
    }
    signature.set_plan(walk);
    return result;
  }

  void forward(Batch& batch) const override {
    const Signature& signature = batch.signature;
    with_dtype(signature.result->dtype, [&]<class T>(T) {
      for (size_t i = 0; i < batch.size(); ++i) {
        const T* x = batch.input<T>(i, 0) + signature.attributes[0];
        T* y = batch.output<T>(i);
        signature.plan<Walk<1>>().for_each_element(
            [=](size_t at, auto offsets) { y[at] = x[offsets[0]]; });
      }
    });
  }

  void backward(Batch& batch) const override {
    for (size_t i = 0; i < batch.size(); ++i) {
      float* dx = batch.accumulator(i, 0) + batch.signature.attributes[0];
      const float* dy = batch.gradient(i);
      batch.signature.plan<Walk<1>>().for_each_element(
          [=](size_t at, auto offsets) { dx[offsets[0]] += dy[at]; });
    }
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

// Picks along an axis by a tensor of indices. Its attributes are the axis, and whether negative
// indices count from the end. A table's rows lie along `row_axis`: DyNet's come after a batch axis.
class Take : public Mover {
 public:
  Take(std::string name, int64_t row_axis) : Mover(std::move(name)), row_axis_(row_axis) {}

  bool reads_rows(std::span<const int64_t> attributes) const override {
    return !attributes.empty() && attributes[0] == row_axis_;
  }

  Type infer(Signature& signature) const override {
    signature.expect(2, 2, 2);
    if (const DType dtype = signature.operands[1]->dtype; dtype != DType::int64) {
      fail(Fault::type, "expected integer indices, got ", dtype_name(dtype),
           dtype == DType::boolean ? "; to apply a mask, use where" : "");
    }
    const Shape& shape = signature.shape(0);
    const size_t axis = shape.axis(signature.attributes[0]);
    const AroundAxis around(shape, axis);
    signature.set_plan(around);
    signature.index_bounds = {signature.attributes[1] ? -shape[axis] : 0, shape[axis]};
    if (around.outer == 1 && signature.size(1) == 1) signature.view = {0, around.inner};
    signature.work = 8 * (1 + around.outer * signature.size(1) * around.inner);
    return {shape.first(axis) + signature.shape(1) + shape.from(axis + 1),
            signature.operands[0]->dtype};
  }

  void forward(Batch& batch) const override {
    const Snapshot::Rows table = batch.has_table() ? batch.table() : Snapshot::Rows{};
    const size_t row_bytes =
        batch.signature.plan<AroundAxis>().inner * item_size(batch.signature.result->dtype);
    for (size_t i = 0; i < batch.size(); ++i) {
      const std::byte* x =
          table.array ? table.array->data<std::byte>() : batch.input<std::byte>(i, 0);
      for_each_row(batch, i, [&](size_t from, size_t to) {
        std::memcpy(batch.output<std::byte>(i) + to * row_bytes, x + from * row_bytes, row_bytes);
      });
    }
  }

  void backward(Batch& batch) const override {
    const size_t width = batch.signature.plan<AroundAxis>().inner;
    for (size_t i = 0; i < batch.size(); ++i) {
      float* dx = batch.has_table() ? nullptr : batch.accumulator(i, 0);
      for_each_row(batch, i, [&](size_t from, size_t to) {
        const Sink sink = dx ? Sink{dx + from * width} : batch.row_sink(int64_t(from), width);
        kernels().pour(batch.gradient(i) + to * width, sink, width);
      });
    }
  }

 private:
  // Calls visit(row of the source, row of the result).
  static void for_each_row(const Batch& batch, size_t i, auto visit) {
    const auto& around = batch.signature.plan<AroundAxis>();
    const std::span indices(batch.input<int64_t>(i, 1), batch.signature.size(1));
    size_t to = 0;
    for (size_t outer = 0; outer < around.outer; ++outer) {
      for (int64_t index : indices) visit((outer + (index < 0)) * around.length + index, to++);
    }
  }

  int64_t row_axis_;
};

// DyNet's pick, which never leaves a batch axis alone: one number is a vector of length 1.
class ColumnPick final : public Take {
 public:
  ColumnPick() : Take("column_pick", 0) {}

  bool reads_rows(std::span<const int64_t>) const override { return false; }

  Type infer(Signature& signature) const override {
    const Type taken = Take::infer(signature);
    return {taken.shape.rank() == 1 ? taken.shape + Shape{1} : taken.shape, taken.dtype};
  }
};

class StopGradient final : public Mover {
 public:
  StopGradient() : Mover("stop_gradient") {}

  Type infer(Signature& signature) const override {
    signature.expect(1, 1, 0);
    signature.differentiable = false;
    return *signature.operands[0];
  }

  void forward(Batch& batch) const override {
    for (size_t i = 0; i < batch.size(); ++i) {
      std::memcpy(batch.output(i), batch.input<std::byte>(i, 0), batch.signature.bytes);
    }
  }
};

}  // namespace

Primitives layout_primitives() {
  return {std::make_shared<Reshape>(),       std::make_shared<Strided>(),
          std::make_shared<Take>("take", 0), std::make_shared<Take>("column_lookup", 1),
          std::make_shared<ColumnPick>(),    std::make_shared<StopGradient>()};
}

}  // namespace plait

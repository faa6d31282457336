// Reducing one axis. The attributes are that axis, and whether it stays with length 1.
#include <functional>

#include "base/error.h"
#include "primitives/registry.h"
#include "primitives/walk.h"
#include "schedule/batch.h"

namespace plait {
namespace {

Shape plan_reduction(Signature& signature) {
  signature.expect(1, 1, 2);
  const Shape& shape = signature.shape(0);
  const size_t axis = shape.axis(signature.attributes[0]);
  signature.set_plan(AroundAxis(shape, axis));
  return shape.first(axis) + (signature.attributes[1] ? Shape{1} : Shape{}) + shape.from(axis + 1);
}

class Sum final : public Primitive {
 public:
  Sum() : Primitive("sum") {}

  DType operand_dtype(size_t, DType given, DType) const override {
    return std::max(given, DType::int64);
  }

  Type infer(Signature& signature) const override {
    const Shape shape = plan_reduction(signature);
    return {shape, signature.operands[0]->dtype};
  }

  void forward(Batch& batch) const override {
    const auto [outer, length, inner] = batch.signature.plan<AroundAxis>();
    for (size_t i = 0; i < batch.size(); ++i) {
      std::memset(batch.output(i), 0, batch.signature.bytes);
      for (size_t row = 0; row < outer; ++row) {
        if (batch.signature.result->dtype == DType::int64) {
          const auto* x = batch.input<uint64_t>(i, 0) + row * length * inner;
          auto* y = batch.output<uint64_t>(i) + row * inner;
          for (size_t at = 0; at < length * inner; ++at) y[at % inner] += x[at];
        } else {
          add_rows(batch.input(i, 0) + row * length * inner, length, inner,
                   batch.output(i) + row * inner);
        }
      }
    }
  }

  void backward(Batch& batch) const override {
    const auto [outer, length, inner] = batch.signature.plan<AroundAxis>();
    for (size_t i = 0; i < batch.size(); ++i) {
      float* dx = batch.accumulator(i, 0);
      const float* dy = batch.gradient(i);
      for (size_t row = 0; row < outer; ++row, dy += inner) {
        for (size_t k = 0; k < length; ++k, dx += inner) {
          if (inner == 1) {
            *dx += *dy;
          } else {
            kernels().pour(dy, {dx}, inner);
          }
        }
      }
    }
  }

 private:
  static void add_rows(const float* x, size_t rows, size_t width, float* y) {
    if (width == 1) {
      *y = float(kernels().sum(x, rows));
      return;
    }
    for (size_t row = 0; row < rows; ++row) kernels().pour(x + row * width, {y}, width);
  }
};

// The first best element along the axis, or its position. NaN beats everything, as in NumPy.
template <class Better>
class Extreme final : public Primitive {
 public:
  Extreme(std::string name, bool position) : Primitive(std::move(name)), position_(position) {}

  DType operand_dtype(size_t, DType given, DType) const override { return given; }

  Type infer(Signature& signature) const override {
    const Shape shape = plan_reduction(signature);
    if (signature.plan<AroundAxis>().length == 0) {
      fail(Fault::value, "expected an axis with elements, got shape ", signature.shape(0));
    }
    return {shape, position_ ? DType::int64 : signature.operands[0]->dtype};
  }

  void forward(Batch& batch) const override {
    with_dtype(batch.signature.operands[0]->dtype, [&]<class T>(T) {
      for (size_t i = 0; i < batch.size(); ++i) {
        const T* x = batch.input<T>(i, 0);
        for_each_best(batch.signature, x, [&](size_t to, size_t from, size_t position) {
          if (position_) {
            batch.output<int64_t>(i)[to] = int64_t(position);
          } else {
            batch.output<T>(i)[to] = x[from];
          }
        });
      }
    });
  }

  void backward(Batch& batch) const override {
    for (size_t i = 0; i < batch.size(); ++i) {
      float* dx = batch.accumulator(i, 0);
      for_each_best(batch.signature, batch.input(i, 0),
                    [&](size_t to, size_t from, size_t) { dx[from] += batch.gradient(i)[to]; });
    }
  }

 private:
  // Calls visit(offset in the result, offset of the best element, its position on the axis).
  template <class T>
  static void for_each_best(const Signature& signature, const T* x, auto visit) {
    const auto [outer, length, inner] = signature.plan<AroundAxis>();
    for (size_t row = 0; row < outer; ++row) {
      for (size_t column = 0; column < inner; ++column) {
        const size_t start = row * length * inner + column;
        size_t position = 0;
        T best = x[start];
        for (size_t k = 1; k < length && best == best; ++k) {
          const T next = x[start + k * inner];
          if (!Better{}(next, best) && next == next) continue;
          best = next;
          position = k;
        }
        visit(row * inner + column, start + position * inner, position);
      }
    }
  }

  bool position_;
};

}  // namespace

Primitives reduction_primitives() {
  return {std::make_shared<Sum>(), std::make_shared<Extreme<std::greater<>>>("max", false),
          std::make_shared<Extreme<std::less<>>>("min", false),
          std::make_shared<Extreme<std::greater<>>>("argmax", true),
          std::make_shared<Extreme<std::less<>>>("argmin", true)};
}

}  // namespace plait

// Comparing, choosing and converting.
#include <functional>

#include "base/error.h"
#include "primitives/registry.h"
#include "primitives/walk.h"
#include "schedule/batch.h"

namespace plait {
namespace {

// A rule of two elements that has no gradient. Its operands are `fixed`, or of their common dtype.
template <class Rule>
class Exact final : public Primitive {
 public:
  explicit Exact(std::string name, std::optional<DType> fixed = std::nullopt)
      : Primitive(std::move(name)), fixed_(fixed) {}

  DType operand_dtype(size_t, DType, DType common) const override {
    if (fixed_ && common > *fixed_) {
      fail(Fault::type, "expected ", dtype_name(*fixed_), " tensors, got ", dtype_name(common));
    }
    return fixed_.value_or(common);
  }

  Type infer(Signature& signature) const override {
    return {plan_broadcast<2>(signature), fixed_.value_or(DType::boolean)};
  }

  void forward(Batch& batch) const override {
    with_dtype(batch.signature.operands[0]->dtype, [&]<class T>(T) {
      for (size_t i = 0; i < batch.size(); ++i) {
        const T *a = batch.input<T>(i, 0), *b = batch.input<T>(i, 1);
        auto* y = batch.output<decltype(Rule{}(*a, *b))>(i);
        batch.signature.plan<Walk<2>>().for_each_element(
            [&](size_t at, auto offsets) { y[at] = Rule{}(a[offsets[0]], b[offsets[1]]); });
      }
    });
  }

 private:
  std::optional<DType> fixed_;
};

struct FloorDivide {
  int64_t operator()(int64_t a, int64_t b) const {
    if (b == 0) fail(Fault::value, "expected a divisor other than zero");
    if (b == -1) return int64_t(-uint64_t(a));
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }
};

class Where final : public Primitive {
 public:
  Where() : Primitive("where") {}

  DType operand_dtype(size_t slot, DType given, DType common) const override {
    if (slot == 0 && given != DType::boolean) {
      fail(Fault::type, "expected a bool condition, got ", dtype_name(given));
    }
    return slot == 0 ? given : common;
  }

  Type infer(Signature& signature) const override {
    const Shape shape = plan_broadcast<3>(signature);
    return {shape, signature.operands[1]->dtype};
  }

  void forward(Batch& batch) const override {
    with_dtype(batch.signature.result->dtype, [&]<class T>(T) {
      for (size_t i = 0; i < batch.size(); ++i) {
        const bool* condition = batch.input<bool>(i, 0);
        const T *a = batch.input<T>(i, 1), *b = batch.input<T>(i, 2);
        T* y = batch.output<T>(i);
        batch.signature.plan<Walk<3>>().for_each_element([&](size_t at, auto offsets) {
          y[at] = condition[offsets[0]] ? a[offsets[1]] : b[offsets[2]];
        });
      }
    });
  }

  void backward(Batch& batch) const override {
    for (size_t i = 0; i < batch.size(); ++i) {
      const bool* condition = batch.input<bool>(i, 0);
      const float* dy = batch.gradient(i);
      float* const sinks[] = {nullptr, batch.accumulator(i, 1), batch.accumulator(i, 2)};
      batch.signature.plan<Walk<3>>().for_each_element([&](size_t at, auto offsets) {
        const size_t slot = condition[offsets[0]] ? 1 : 2;
        if (sinks[slot]) sinks[slot][offsets[slot]] += dy[at];
      });
    }
  }
};

// Its attribute is the dtype to convert to. To its own dtype, it is a copy.
class Cast final : public Primitive {
 public:
  Cast() : Primitive("cast") {}

  DType operand_dtype(size_t, DType given, DType) const override { return given; }

  Type infer(Signature& signature) const override {
    signature.expect(1, 1, 1);
    const int64_t dtype = signature.attributes[0];
    if (dtype < 0 || dtype > int64_t(DType::float32)) fail(Fault::value, "no dtype ", dtype);
    return {signature.shape(0), DType(dtype)};
  }

  void forward(Batch& batch) const override {
    with_dtype(batch.signature.operands[0]->dtype, [&]<class From>(From) {
      with_dtype(batch.signature.result->dtype, [&]<class To>(To) {
        for (size_t i = 0; i < batch.size(); ++i) {
          const From* x = batch.input<From>(i, 0);
          std::transform(x, x + batch.signature.size(0), batch.output<To>(i), convert<From, To>);
        }
      });
    });
  }

  void backward(Batch& batch) const override {
    for (size_t i = 0; i < batch.size(); ++i) {
      kernels().pour(batch.gradient(i), batch.sink(i, 0), batch.signature.size(0));
    }
  }

 private:
  template <class From, class To>
  static To convert(From x) {
    if constexpr (std::is_same_v<From, float> && std::is_same_v<To, int64_t>) {
      if (!(x >= -0x1p63f && x < 0x1p63f)) fail(Fault::value, "expected to fit int64, got ", x);
    }
    return To(x);
  }
};

}  // namespace

Primitives logic_primitives() {
  return {std::make_shared<Exact<std::less<>>>("less"),
          std::make_shared<Exact<std::less_equal<>>>("less_equal"),
          std::make_shared<Exact<std::equal_to<>>>("equal"),
          std::make_shared<Exact<std::not_equal_to<>>>("not_equal"),
          std::make_shared<Exact<std::logical_and<>>>("logical_and", DType::boolean),
          std::make_shared<Exact<std::logical_or<>>>("logical_or", DType::boolean),
          std::make_shared<Exact<FloorDivide>>("floor_divide", DType::int64),
          std::make_shared<Where>(),
          std::make_shared<Cast>()};
}

}  // namespace plait

// Arithmetic: a primitive for each of the unary and binary kernels.
#include <map>

#include "primitives/registry.h"
#include "primitives/walk.h"
#include "schedule/batch.h"

namespace plait {
namespace {

class Unary final : public Primitive {
 public:
  explicit Unary(const UnaryKernel& kernel) : Primitive(kernel.name), kernel_(kernel) {}

  Type infer(Signature& signature) const override {
    signature.expect(1, 1, 0);
    signature.differentiable = kernel_.backward != nullptr;
    return signature.shape(0);
  }

  void forward(Batch& batch) const override {
    const size_t size = batch.signature.size(0);
    for (size_t i = 0; i < batch.size(); ++i) {
      kernel_.forward(batch.input(i, 0), batch.output(i), size);
    }
  }

  void backward(Batch& batch) const override {
    const size_t size = batch.signature.size(0);
    for (size_t i = 0; i < batch.size(); ++i) {
      kernel_.backward(batch.input(i, 0), batch.output(i), batch.gradient(i), batch.sink(i, 0),
                       size);
    }
  }

 private:
  const UnaryKernel& kernel_;
};

using IntegerRule = int64_t (*)(int64_t, int64_t);

// The operations that keep integers integral. They wrap around, as NumPy's do.
IntegerRule integer_rule(const std::string& name) {
  const std::map<std::string, IntegerRule> rules = {
      {"add", [](int64_t a, int64_t b) { return int64_t(uint64_t(a) + uint64_t(b)); }},
      {"subtract", [](int64_t a, int64_t b) { return int64_t(uint64_t(a) - uint64_t(b)); }},
      {"multiply", [](int64_t a, int64_t b) { return int64_t(uint64_t(a) * uint64_t(b)); }},
      {"maximum", [](int64_t a, int64_t b) { return std::max(a, b); }},
      {"minimum", [](int64_t a, int64_t b) { return std::min(a, b); }},
  };
  return rules.contains(name) ? rules.at(name) : nullptr;
}

class Binary final : public Primitive {
 public:
  explicit Binary(const BinaryKernel& kernel)
      : Primitive(kernel.name), kernel_(kernel), integer_rule_(integer_rule(name)) {}

  DType operand_dtype(size_t, DType, DType common) const override {
    return integer_rule_ ? std::max(common, DType::int64) : DType::float32;
  }

  Type infer(Signature& signature) const override {
    const Shape shape = plan_broadcast<2>(signature);
    return {shape, signature.operands[0]->dtype};
  }

  void forward(Batch& batch) const override {
    const auto& walk = batch.signature.plan<Walk<2>>();
    if (batch.signature.result->dtype == DType::int64) return forward_integers(batch, walk);
    for (size_t i = 0; i < batch.size(); ++i) {
      const float *a = batch.input(i, 0), *b = batch.input(i, 1);
      float* y = batch.output(i);
      walk.for_each_run([&](size_t at, auto offsets) {
        kernel_.forward({a + offsets[0], walk.step(0) == 0}, {b + offsets[1], walk.step(1) == 0},
                        y + at, walk.run_length());
      });
    }
  }

  void backward(Batch& batch) const override {
    const Signature& signature = batch.signature;
    const auto& walk = signature.plan<Walk<2>>();
    const size_t size = signature.result->size;
    if (signature.size(0) == size && signature.size(1) == size) return backward_alike(batch, size);
    for (size_t i = 0; i < batch.size(); ++i) {
      const float *a = batch.input(i, 0), *b = batch.input(i, 1), *dy = batch.gradient(i);
      for (size_t side : {0, 1}) {
        const bool written_once = signature.size(side) == size;
        const Sink sink = written_once ? batch.sink(i, side) : Sink{batch.accumulator(i, side)};
        if (!sink.data) continue;
        walk.for_each_run([&](size_t at, auto offsets) {
          kernel_.backward[side]({a + offsets[0], walk.step(0) == 0},
                                 {b + offsets[1], walk.step(1) == 0}, dy + at,
                                 {sink.data + offsets[side], sink.fresh}, walk.run_length());
        });
      }
    }
  }

 private:
  void backward_alike(Batch& batch, size_t size) const {
    for (size_t i = 0; i < batch.size(); ++i) {
      const Run a{batch.input(i, 0), false}, b{batch.input(i, 1), false};
      for (size_t side : {0, 1}) {
        const Sink sink = batch.sink(i, side);
        if (sink.data) kernel_.backward[side](a, b, batch.gradient(i), sink, size);
      }
    }
  }

  void forward_integers(Batch& batch, const Walk<2>& walk) const {
    for (size_t i = 0; i < batch.size(); ++i) {
      const int64_t *a = batch.input<int64_t>(i, 0), *b = batch.input<int64_t>(i, 1);
      int64_t* y = batch.output<int64_t>(i);
      walk.for_each_element(
          [&](size_t at, auto offsets) { y[at] = integer_rule_(a[offsets[0]], b[offsets[1]]); });
    }
  }

  const BinaryKernel& kernel_;
  IntegerRule integer_rule_;
};

}  // namespace

Primitives elementwise_primitives() {
  Primitives all;
  for (const UnaryKernel* kernel = kernels().unary; kernel->name; ++kernel) {
    all.push_back(std::make_shared<Unary>(*kernel));
  }
  for (const BinaryKernel* kernel = kernels().binary; kernel->name; ++kernel) {
    all.push_back(std::make_shared<Binary>(*kernel));
  }
  return all;
}

}  // namespace plait

// Random draws. Each takes its key as an operand, so that draws batch and never depend on order.
#include "base/error.h"
#include "primitives/registry.h"
#include "schedule/batch.h"

namespace plait {
namespace {

void expect_key(const Signature& signature, size_t slot) {
  if (signature.size(slot) != 1)
    fail(Fault::value, "expected one key, got ", signature.shape(slot));
}

// Takes a key. Its attributes are the shape.
class Uniform final : public Primitive {
 public:
  Uniform() : Primitive("uniform") {}

  DType operand_dtype(size_t, DType, DType) const override { return DType::int64; }

  Type infer(Signature& signature) const override {
    signature.expect(1, 1, signature.attributes.size());
    expect_key(signature, 0);
    return Shape(signature.attributes);
  }

  void forward(Batch& batch) const override {
    for (size_t i = 0; i < batch.size(); ++i) {
      kernels().uniform(*batch.input<uint64_t>(i, 0), batch.output(i),
                        batch.signature.result->size);
    }
  }
};

// Takes a tensor and a key. Its attribute is the rate. Backward draws the same mask again.
class Dropout final : public Primitive {
 public:
  Dropout() : Primitive("dropout") {}

  bool has_float_attributes() const override { return true; }
  DType operand_dtype(size_t slot, DType, DType) const override {
    return slot == 1 ? DType::int64 : DType::float32;
  }

  Type infer(Signature& signature) const override {
    signature.expect(2, 2, 1);
    expect_key(signature, 1);
    return signature.shape(0);
  }

  void forward(Batch& batch) const override {
    for (size_t i = 0; i < batch.size(); ++i) {
      apply_mask(batch, i, batch.input(i, 0), {batch.output(i), true});
    }
  }

  void backward(Batch& batch) const override {
    for (size_t i = 0; i < batch.size(); ++i)
      apply_mask(batch, i, batch.gradient(i), batch.sink(i, 0));
  }

 private:
  static void apply_mask(const Batch& batch, size_t i, const float* from, Sink to) {
    kernels().dropout(*batch.input<uint64_t>(i, 1), attribute_float(batch.signature.attributes[0]),
                      from, to, batch.signature.size(0));
  }
};

}  // namespace

Primitives random_primitives() {
  return {std::make_shared<Uniform>(), std::make_shared<Dropout>()};
}

}  // namespace plait

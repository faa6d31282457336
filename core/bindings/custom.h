#pragma once

#include "bindings/interpreter.h"
#include "graph/primitive.h"

namespace plait {

// A primitive made of two Python functions over arrays that have the batch as their first axis:
// forward(*inputs), and backward(gradient, output, *inputs), which gives an array or None for each.
class Custom final : public Primitive {
 public:
  Custom(std::string name, const Type& result, nb::object rule)
      : Primitive(std::move(name)), rule(std::move(rule)), result_(result) {}

  DType operand_dtype(size_t, DType given, DType) const override { return given; }
  Type infer(Signature& signature) const override;
  void forward(Batch& batch) const override;
  void backward(Batch& batch) const override;

  const nb::object rule;  // Has `forward` and `backward`.

 private:
  Type result_;
};

}  // namespace plait

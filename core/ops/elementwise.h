#pragma once

#include "ops/mapped.h"

namespace plait {

// A formula of one result over operands that broadcast together: one function, or several fused.
class Elementwise : public Mapped {
 public:
  enum Attribute { batch_first };
  static constexpr size_t most_operands = Tiling::most_arrays - 1, most_calls = 24;

  explicit Elementwise(const Function& function);
  // `outer` with `inner` in place of its operand at `slot`.
  Elementwise(const Elementwise& outer, size_t slot, const Elementwise& inner);

  // The same, from a cache that all graphs share. Null if the formula would be too large.
  static std::shared_ptr<const Primitive> fused(const std::shared_ptr<const Primitive>& outer,
                                                size_t slot,
                                                const std::shared_ptr<const Primitive>& inner);

  bool is_fused() const { return formula.calls.size() > 1; }

  DType operand_dtype(size_t slot, DType given, DType common) const override;
  Type infer(Signature& signature) const override;

 private:
  Elementwise(std::string name, const Formula& formula);

  Function::Typing typing() const { return formula.calls.back().function->typing; }
};

}  // namespace plait

#pragma once

#include "graph/primitive.h"
#include "ops/formula.h"
#include "ops/tiling.h"

namespace plait {

// A primitive that applies a formula at each element, as one Map command forward and one backward.
// Its plan is a Tiling, whose first array is the result and whose others are the formula's inputs.
class Mapped : public Primitive {
 public:
  // `slots` says which operand each of the formula's inputs comes from. Inputs that come from the
  // same operand are neighbours, and together cover it.
  Mapped(std::string name, std::vector<std::string> attribute_names, Formula formula,
         std::vector<size_t> slots);

  void forward(Batch& batch) const override;
  void backward(Batch& batch) const override;
  void complete_gradients(Batch& batch) const override;

  const Formula formula;

 protected:
  // Fills in what `infer` has in common for all such primitives.
  void plan(Signature& signature, Tiling tiling) const;

 private:
  class Lowering;

  // Evaluates an expression that has an output for each result, which goes to start_of(member).
  void map_results(Batch& batch, const ScalarExpression& expression, auto start_of) const;

  const std::vector<size_t> slots_;
  const ScalarExpression forward_, completion_;  // The second is empty if there is one result.
  const Formula::Backward backward_;
};

}  // namespace plait

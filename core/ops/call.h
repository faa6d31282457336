// Several steps of a program as one node, so that they are recorded, rewritten and scheduled once.
//
// The node's buffer is a frame, which holds every step's result. To run a step, the call makes
// short-lived nodes whose values lie in the frames, and hands them to the step's own primitive.
// A recurrent cell goes several rounds in one node, with a frame for each.
#pragma once

#include "graph/node.h"

namespace plait {

class Call final : public Primitive {
 public:
  enum Attribute { rounds };

  // Where a step finds one of its operands.
  struct Argument {
    enum Kind {
      fixed,    // An operand of the call that is the same for every example.
      carried,  // An operand of the call at first, and then at `offset` in the frame before.
      fresh,    // An operand of the call. These come last, and each round adds its own.
      inner,    // At `offset` in this round's frame.
    };

    Kind kind;
    uint32_t slot, offset;
    Type type;
  };
  struct Step {
    std::shared_ptr<const Primitive> primitive;
    std::vector<int64_t> attributes;
    std::vector<Argument> arguments;
    uint32_t offset;                // Of its results in a frame.
    uint32_t part_size, parts;      // Each part is a piece of the call's result.
    uint32_t first_piece = 0;
  };

  Call(std::vector<Step> steps, uint32_t frame_size, uint32_t fresh_count);

  bool reads_int8(size_t, std::span<const int64_t>, std::span<const Type* const>) const override {
    return true;  // The trace has decoded whatever a step cannot read.
  }
  Type infer(Signature& signature) const override;
  void forward(Batch& batch) const override;
  void backward(Batch& batch) const override;
  void backward_deferred(Batch& batch) const override;

  // The signature of each step in a node of this primitive.
  static std::span<const Signature* const> signatures_in(const Signature& call) {
    return call.plan<std::vector<const Signature*>>();
  }
  // Where an argument lies in some round: in one of the call's slots, or else in its own result.
  struct Place {
    static constexpr uint32_t own = UINT32_MAX;

    uint32_t slot, offset;
  };
  Place locate(const Argument& argument, uint32_t round) const {
    const uint32_t start = round * frame_size + argument.offset;
    if (argument.kind == Argument::inner) return {Place::own, start};
    if (argument.kind == Argument::carried && round > 0) return {Place::own, start - frame_size};
    return {argument.slot + (argument.kind == Argument::fresh ? round * fresh_count : 0), 0};
  }
  size_t most_rounds() const;

  const std::vector<Step> steps;
  const uint32_t frame_size, fresh_count;

 private:
  class Lowering;

  std::vector<const Signature*> infer_steps(const Signature& signature) const;

  std::vector<Signature::Piece> pieces_;  // Of one frame.
};

}  // namespace plait

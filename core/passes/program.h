#pragma once

#include "graph/tape.h"

namespace plait {

// A traced function, with the passes already run on it. It belongs to no graph and never changes,
// so any thread can record it on any tape.
//
// It records a few nodes and not one, so that they batch apart: an LSTM's product on its input
// runs once for a whole sequence, though the product on its state has to wait for each step.
class Program {
 public:
  // From the tape of a trace, which it rewrites. The outputs must have handles.
  Program(Tape& traced, std::span<const Ref> outputs);

  // The leaves of the traced tape that it reads, but for literals. The caller supplies each.
  const std::vector<NodeId>& inputs() const { return inputs_; }
  // How many values `record` needs room for.
  size_t value_count() const { return inputs_.size() + literals_.size() + steps_.size(); }
  size_t step_count() const { return steps_.size(); }

  // Adds its numbers to the tape, and to `values`. They serve any number of calls of `record`.
  void add_literals(Tape& tape, Ref* values) const;
  // `values` starts with a tensor for each input, of the type that it was traced with.
  void record(Tape& tape, Ref* values) const;
  Ref output(Tape& tape, const Ref* values, size_t index) const {
    return resolve(tape, values, outputs_[index]);
  }

 private:
  struct Literal {
    DType dtype;
    int64_t bits;
  };
  // Part of an input, a literal or a step's result.
  struct Use {
    uint32_t value;
    uint32_t offset;
    bool has_own_type;  // Whether `type` is just that of the value.
    Type type;
  };
  struct Step {
    std::shared_ptr<const Primitive> primitive;
    std::vector<int64_t> attributes;
    std::vector<Use> operands;
  };

  [[gnu::always_inline]] static Ref resolve(Tape& tape, const Ref* values, const Use& use) {
    Ref ref = values[use.value];
    ref.offset += use.offset;
    if (!use.has_own_type) ref.type = tape.signatures.intern(use.type.on(*ref.type->device));
    return ref;
  }

  std::vector<NodeId> inputs_;
  std::vector<Literal> literals_;
  std::vector<Step> steps_;
  std::vector<Use> outputs_;
};

}  // namespace plait

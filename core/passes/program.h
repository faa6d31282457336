#pragma once

#include "base/small_vector.h"
#include "passes/outlining.h"

namespace plait {

// A traced function, with the passes already run on it. It belongs to no graph and never changes,
// so any thread can record it on any tape. It records a few nodes, of which one may be a Call.
class Program {
 public:
  // From the tape of a trace, which it rewrites. The outputs must have handles.
  Program(Tape& traced, std::span<const Ref> outputs, const LateArguments& late);

  // The leaves of the traced tape that it reads, but for literals. The caller supplies each.
  const std::vector<NodeId>& inputs() const { return inputs_; }
  // How many values `record` needs room for.
  size_t value_count() const { return inputs_.size() + literals_.size() + steps_.size(); }
  // How many operations it stands for, after the passes.
  size_t operation_count() const { return operation_count_; }
  // Whether it holds any shape or offset that would be wrong for inputs of other lengths.
  bool has_fixed_lengths() const { return has_fixed_lengths_; }

  // Adds its numbers to the tape, and to `values`. They serve any number of calls of `record`.
  void add_literals(Tape& tape, Ref* values) const;
  // `values` starts with a tensor for each input.
  void record(Tape& tape, Ref* values) const { record_steps(tape, values, steps_.size()); }
  Ref output(Tape& tape, const Ref* values, size_t index, size_t round = 0) const {
    Ref ref = resolve(tape, values, outputs_[index]);
    ref.offset += uint32_t(round * frame_size_);
    return ref;
  }

  // A recurrent cell can record this many rounds as one Call, in place of `record` for each.
  size_t most_rounds() const { return most_rounds_; }
  class Rounds {
   public:
    Rounds(const Program& program, Tape& tape, Ref* values)
        : program_(program), tape_(tape), values_(values) {}
    // Records what one round does before the call. Only the first reads the state in `values`.
    void add();
    void finish();

   private:
    const Program& program_;
    Tape& tape_;
    Ref* values_;
    SmallVector<Ref, 64> operands_;
    int64_t count_ = 0;
  };

 private:
  struct Literal {
    DType dtype;
    int64_t bits;
  };
  // An input, a literal or a step's result: one of its parts, or else a view at some offset.
  struct Use {
    uint32_t value;
    uint32_t part_or_offset;
    std::optional<KnownType> view;
  };
  struct Step {
    std::shared_ptr<const Primitive> primitive;
    std::vector<int64_t> attributes;
    std::vector<Use> operands;
  };

  [[gnu::always_inline]] static Ref resolve(Tape& tape, const Ref* values, const Use& use) {
    Ref ref = values[use.value];
    ref.offset += use.part_or_offset * (use.view ? 1 : uint32_t(ref.type->size));
    if (use.view) ref.type = tape.signatures.intern(*use.view, *ref.type->device);
    return ref;
  }
  void record_steps(Tape& tape, Ref* values, size_t count) const;

  std::vector<NodeId> inputs_;
  std::vector<Literal> literals_;
  std::vector<Step> steps_;
  std::vector<Use> outputs_;
  size_t operation_count_ = 0;
  bool has_fixed_lengths_ = false;
  size_t most_rounds_ = 1, frame_size_ = 0, fresh_count_ = 0;
};

}  // namespace plait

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
  // Whether it holds a shape or an offset that would be wrong for inputs of other lengths.
  bool has_fixed_lengths() const { return has_fixed_lengths_; }

  // Adds its numbers to the tape, and to `values`. They serve any number of calls of `record`.
  void add_literals(Tape& tape, Tape::Input* values) const;
  // `values` starts with a tensor for each input.
  void record(Tape& tape, Tape::Input* values) const;
  [[gnu::always_inline]] Tape::Input output(Tape& tape, const Tape::Input* values,
                                            size_t index) const {
    return resolve(tape, values, outputs_[index]);
  }

 private:
  struct Literal {
    DType dtype;
    int64_t bits;
  };
  struct View {
    Type type;
    Site site = Site::make();
  };
  // An input, a literal or a step's result: one of its parts, or else a view at some offset.
  struct Use {
    uint32_t value;
    uint32_t part_or_offset = 0;
    std::shared_ptr<const View> view = nullptr;
  };
  struct Step {
    std::shared_ptr<const Primitive> primitive;
    std::vector<int64_t> attributes;
    std::vector<Use> operands = {};
    Site site = Site::make();
    bool has_views = false;  // Among its operands.
  };

  [[gnu::always_inline]] static Tape::Input part_of(const Tape::Input* values, const Use& use) {
    const auto& [place, type, node, word] = values[use.value];
    return {place + (use.part_or_offset * type->size << 32), type, node, word};
  }
  static Tape::Input view_of(Tape& tape, const Tape::Input* values, const Use& use);
  [[gnu::always_inline]] static Tape::Input resolve(Tape& tape, const Tape::Input* values,
                                                    const Use& use) {
    return use.view ? view_of(tape, values, use) : part_of(values, use);
  }
  static Tape::Input record_any(Tape& tape, const Tape::Input* values, const Step& step);

  std::vector<NodeId> inputs_;
  std::vector<Literal> literals_;
  std::vector<Step> steps_;
  std::vector<Use> outputs_;
  bool has_fixed_lengths_ = false;
};

}  // namespace plait

#include "passes/outlining.h"

namespace plait {
namespace {

// A call's members must have the same shapes, so matrices, whose lengths vary, are left to batch
// step by step.
bool takes_only_vectors(const Tape& traced) {
  return std::ranges::all_of(traced.sources(), [&](const Tape::Source& source) {
    const Type& type = *source.leaf.type;
    return traced[source.leaf.node].kind != Node::Kind::placeholder || type.shape.rank() == 0 ||
           int64_t(type.size) == type.shape.back();
  });
}

// Only an operand that is no float can make a step fail, which would spoil the whole call.
bool fits_in_call(const Signature& step) {
  const auto is_float = [](const Type* type) { return type->dtype == DType::float32; };
  return step.pure && step.differentiable && !step.is_transfer && step.result->size > 0 &&
         std::ranges::all_of(step.operands, is_float);
}

class Outliner {
 public:
  Outliner(const Tape& traced, std::span<const NodeId> steps, std::span<const Ref> outputs,
           const LateArguments& late)
      : traced_(traced), steps_(steps), outputs_(outputs), late_(late), facts_(traced.size()) {
    result_.sides.resize(traced.size()), result_.offsets.resize(traced.size());
  }

  Outline run() {
    constexpr size_t most_arguments = 31, most_floats = 16 << 10;
    if (late_.leaves.empty() || late_.leaves.size() > most_arguments) return result_;
    if (!takes_only_vectors(traced_)) return result_;
    choose_sides();
    size_t floats = 0, pieces = 0;
    bool uses_weights = false;
    for (NodeId id : inside_) {
      const Signature& step = *traced_[id].signature;
      result_.offsets[id] = uint32_t(std::exchange(floats, floats + step.bytes / sizeof(float)));
      pieces += step.parts;
      uses_weights |= step.deferred_rows > 0;
    }
    if (inside_.size() < 2 || !uses_weights || pieces > Signature::most_pieces ||
        floats > most_floats) {
      std::ranges::fill(result_.sides, Outline::before);
      return result_;
    }
    result_.loops = can_loop();
    make_call(uint32_t(floats));
    return result_;
  }

 private:
  struct Facts {
    uint32_t awaits = 0;  // A bit for each late argument that it depends on.
    bool varies = false;  // Between examples.
    bool is_output = false, follows_output = false;
  };

  void choose_sides() {
    for (NodeId id = 0; id < traced_.size(); ++id) {
      facts_[id].varies = traced_[id].kind == Node::Kind::placeholder;
    }
    for (size_t at = 0; at < late_.leaves.size(); ++at) {
      for (NodeId leaf : late_.leaves[at]) facts_[leaf].awaits |= 1u << at;
    }
    for (const Ref& output : outputs_) facts_[output.node].is_output = true;
    const uint32_t all = (1u << late_.leaves.size()) - 1;
    for (NodeId id : steps_) {
      Facts& own = facts_[id];
      Outline::Side latest = Outline::before;
      for (Operand operand : traced_[id].inputs()) {
        const Facts& input = facts_[operand.node];
        own.awaits |= input.awaits, own.varies |= input.varies;
        own.follows_output |= input.is_output || input.follows_output;
        latest = std::max(latest, result_.sides[operand.node]);
      }
      const Signature& step = *traced_[id].signature;
      // An output layer, or the next layer's product, can wait for the whole sequence.
      const bool can_wait = step.is_product && own.follows_output && !late_.is_state;
      if (own.awaits == all && latest != Outline::after && fits_in_call(step) && !can_wait) {
        result_.sides[id] = Outline::inside;
        inside_.push_back(id);
      } else if (latest != Outline::before) {
        result_.sides[id] = Outline::after;
      }
    }
  }

  bool can_loop() const {
    const std::vector<NodeId>& state = late_.leaves[0];
    if (!late_.is_state || state.size() != outputs_.size()) return false;
    for (size_t k = 0; k < state.size(); ++k) {
      if (result_.sides[outputs_[k].node] != Outline::inside ||
          outputs_[k].type != traced_.sources()[traced_[state[k]].source].leaf.type) {
        return false;
      }
    }
    // The gradient of an argument that is a view is found by the nodes that its round recorded.
    const auto is_other_argument = [&](Operand input) {
      return traced_[input.node].kind == Node::Kind::placeholder && !facts_[input.node].awaits;
    };
    return std::ranges::all_of(steps_, [&](NodeId id) {
      if (result_.sides[id] != Outline::inside) return !facts_[id].awaits;
      return std::ranges::none_of(traced_[id].inputs(), is_other_argument);
    });
  }

  uint32_t place_in_frame(Operand operand) const {
    return result_.offsets[operand.node] + operand.offset;
  }

  Call::Argument argument_for(const Ref& operand) const {
    if (result_.sides[operand.node] == Outline::inside) {
      return {Call::Argument::inner, 0, place_in_frame(operand), *operand.type};
    }
    if (result_.loops && facts_[operand.node].awaits) {
      const size_t k = std::ranges::find(late_.leaves[0], operand.node) - late_.leaves[0].begin();
      const uint32_t offset = place_in_frame(outputs_[k]) + operand.offset;
      return {Call::Argument::carried, 0, offset, *operand.type};
    }
    const auto kind = facts_[operand.node].varies ? Call::Argument::fresh : Call::Argument::fixed;
    return {kind, 0, 0, *operand.type};
  }

  void make_call(uint32_t frame_size) {
    std::vector<Call::Step> steps;
    std::vector<std::pair<Call::Argument*, Ref>> outer;
    for (NodeId id : inside_) {
      const Signature& signature = *traced_[id].signature;
      Call::Step& step = steps.emplace_back(signature.primitive, signature.attributes,
                                            std::vector<Call::Argument>(), result_.offsets[id],
                                            signature.result->size, signature.parts);
      step.arguments.reserve(signature.operands.size());
      for (size_t slot = 0; slot < signature.operands.size(); ++slot) {
        const Ref operand{traced_[id].operands[slot], signature.operands[slot]};
        Call::Argument& argument = step.arguments.emplace_back(argument_for(operand));
        if (argument.kind != Call::Argument::inner) outer.emplace_back(&argument, operand);
      }
    }
    std::ranges::stable_sort(outer, {}, [](const auto& use) { return use.first->kind; });
    std::vector<Ref>& operands = result_.operands;
    uint32_t fresh_count = 0;
    for (const auto& [argument, operand] : outer) {
      const auto same = [&](const Ref& known) { return known == operand && known.type == operand.type; };
      argument->slot = uint32_t(std::ranges::find_if(operands, same) - operands.begin());
      if (argument->slot < operands.size()) continue;
      operands.push_back(operand);
      fresh_count += argument->kind == Call::Argument::fresh;
    }
    result_.call = std::make_shared<Call>(std::move(steps), frame_size, fresh_count);
  }

  const Tape& traced_;
  std::span<const NodeId> steps_;
  std::span<const Ref> outputs_;
  const LateArguments& late_;
  std::vector<Facts> facts_;  // By node.
  std::vector<NodeId> inside_;
  Outline result_;
};

}  // namespace

Outline outline(const Tape& traced, std::span<const NodeId> steps, std::span<const Ref> outputs,
                const LateArguments& late) {
  return Outliner(traced, steps, outputs, late).run();
}

}  // namespace plait

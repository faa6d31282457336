#include "passes/program.h"

#include "passes/passes.h"

namespace plait {
namespace {

// The nodes that the outputs depend on, in order. A merged product's weights may come after it.
std::vector<NodeId> needed_by(const Tape& traced, std::span<const Ref> outputs) {
  std::vector<bool> needed(traced.size());
  for (const Ref& output : outputs) needed[output.node] = true;
  for (auto id = NodeId(traced.size()); id-- > 0;) {
    if (!needed[id] || !traced[id].signature) continue;
    for (Operand input : traced[id].inputs()) needed[input.node] = true;
  }
  std::vector<NodeId> ids;
  for (NodeId id = 0; id < traced.size(); ++id) {
    if (needed[id]) ids.push_back(id);
  }
  return ids;
}

}  // namespace

Program::Program(Tape& traced, std::span<const Ref> outputs, const LateArguments& late) {
  Rewrites rewrites(traced);
  run_passes(rewrites, {0, NodeId(traced.size())});

  std::vector<NodeId> numbers, computed;
  for (NodeId id : needed_by(traced, outputs)) {
    const bool is_number = traced[id].kind == Node::Kind::literal;
    (traced[id].signature ? computed : is_number ? numbers : inputs_).push_back(id);
  }
  std::vector<uint32_t> value_of(traced.size());
  for (uint32_t at = 0; at < inputs_.size(); ++at) value_of[inputs_[at]] = at;
  for (NodeId id : numbers) {
    value_of[id] = uint32_t(value_count());
    literals_.push_back({DType::float32, traced[id].literal});
  }
  const Outline cut = outline(traced, computed, outputs, late);
  const auto use = [&](const Ref& operand) -> Use {
    const Node& node = traced[operand.node];
    const uint32_t value = value_of[operand.node];
    const Type& type = *operand.type;
    if (node.kind == Node::Kind::literal) {
      literals_[value - inputs_.size()].dtype = type.dtype;  // Only its users know that.
      return type.shape.rank() == 0 ? Use{value} : Use{value, 0, KnownType(type)};
    }
    const Type* own =
        node.signature ? node.signature->result : traced.sources()[node.source].leaf.type;
    if (&type == own && type.size > 0 && cut.sides[operand.node] != Outline::inside) {
      return {value, uint32_t(operand.offset / type.size)};
    }
    has_fixed_lengths_ |= !node.is_shared();
    return {value, cut.offsets[operand.node] + operand.offset, KnownType(type)};
  };
  const auto add_steps = [&](Outline::Side side) {
    for (NodeId id : computed) {
      if (cut.sides[id] != side) continue;
      value_of[id] = uint32_t(value_count());
      if (side == Outline::inside) continue;
      const Signature& signature = *traced[id].signature;
      Step& step = steps_.emplace_back(signature.primitive, signature.attributes);
      for (size_t slot = 0; slot < signature.operands.size(); ++slot) {
        step.operands.push_back(use({traced[id].operands[slot], signature.operands[slot]}));
      }
    }
  };
  add_steps(Outline::before);
  if (cut.call) {
    add_steps(Outline::inside);
    Step& step = steps_.emplace_back(cut.call, std::vector<int64_t>{1});
    for (const Ref& operand : cut.operands) step.operands.push_back(use(operand));
    add_steps(Outline::after);
    if (cut.loops) most_rounds_ = cut.call->most_rounds();
    frame_size_ = cut.call->frame_size, fresh_count_ = cut.call->fresh_count;
  }
  for (const Ref& output : outputs) outputs_.push_back(use(output));
  operation_count_ = computed.size();
  rewrites.undo(0, [](Node&) {});
}

void Program::add_literals(Tape& tape, Ref* values) const {
  values += inputs_.size();
  for (const auto [dtype, bits] : literals_) *values++ = tape.literal(dtype, bits);
}

void Program::record_steps(Tape& tape, Ref* values, size_t count) const {
  Ref* result = values + inputs_.size() + literals_.size();
  for (const Step& step : std::span(steps_.data(), count)) {
    const auto record_with =
        [&]<size_t arity>(std::span<Ref, arity> operands) __attribute__((always_inline)) {
#pragma GCC unroll 3
          for (size_t slot = 0, end = operands.size(); slot < end; ++slot) {
            operands[slot] = resolve(tape, values, step.operands[slot]);
          }
          *result++ = tape.record(step.primitive, step.attributes, operands).first;
        };
    // Recurrent cells are mostly made of steps with three operands.
    if (std::array<Ref, 3> three; step.operands.size() == three.size()) {
      record_with(std::span(three));
    } else {
      record_with(std::span(LocalBuffer<Ref>(step.operands.size()).data(), step.operands.size()));
    }
  }
}

// In a program that loops, the call is the last step.
void Program::Rounds::add() {
  program_.record_steps(tape_, values_, program_.steps_.size() - 1);
  const std::span<const Use> uses = program_.steps_.back().operands;
  for (const Use& use : count_++ == 0 ? uses : uses.last(program_.fresh_count_)) {
    operands_.push_back(resolve(tape_, values_, use));
  }
}

void Program::Rounds::finish() {
  values_[program_.value_count() - 1] =
      tape_.record(program_.steps_.back().primitive, {&count_, 1}, operands_).first;
}

}  // namespace plait

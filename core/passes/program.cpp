#include "passes/program.h"

#include "passes/passes.h"

namespace plait {

Program::Program(Tape& traced, std::span<const Ref> outputs) {
  const auto size = NodeId(traced.size());
  Rewrites rewrites(traced);
  run_passes(rewrites, {0, size});

  std::vector<bool> needed(size);
  for (const Ref& output : outputs) needed[output.node] = true;
  for (NodeId id = size; id-- > 0;) {
    if (!needed[id] || !traced[id].signature) continue;
    for (Operand input : traced[id].inputs()) needed[input.node] = true;
  }
  std::vector<uint32_t> value_of(size);
  for (NodeId id = 0; id < size; ++id) {
    if (!needed[id] || traced[id].signature || traced[id].kind == Node::Kind::literal) continue;
    value_of[id] = uint32_t(inputs_.size());
    inputs_.push_back(id);
  }
  const auto use = [&](Operand operand, const Type* type) -> Use {
    const Node& node = traced[operand.node];
    if (node.kind == Node::Kind::literal) {
      return {Use::literal, 0, type->shape.rank() == 0, node.literal, *type};
    }
    const Type* own =
        node.signature ? node.signature->result : traced.sources()[node.source].leaf.type;
    return {value_of[operand.node], operand.offset, type == own, 0, *type};
  };
  for (NodeId id = 0; id < size; ++id) {
    const Signature* signature = traced[id].signature;
    if (!needed[id] || !signature) continue;
    value_of[id] = uint32_t(value_count());
    Step& step = steps_.emplace_back(Step{signature->primitive, signature->attributes});
    for (size_t slot = 0; slot < signature->operands.size(); ++slot) {
      step.operands.push_back(use(traced[id].operands[slot], signature->operands[slot]));
    }
  }
  for (const Ref& output : outputs) outputs_.push_back(use(output, output.type));
  rewrites.undo(0, [](Node&) {});
}

void Program::record(Tape& tape, Ref* values) const {
  std::array<Ref, 24> few;
  std::vector<Ref> many;
  Ref* result = values + inputs_.size();
  for (const Step& step : steps_) {
    const size_t count = step.operands.size();
    if (count > few.size()) many.resize(count);
    const std::span<Ref> operands(count > few.size() ? many.data() : few.data(), count);
    for (size_t slot = 0; slot < count; ++slot)
      operands[slot] = resolve(tape, values, step.operands[slot]);
    *result++ = tape.record(step.primitive, step.attributes, operands).first;
  }
}

}  // namespace plait

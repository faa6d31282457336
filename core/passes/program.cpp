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
  for (NodeId id = 0; id < size; ++id) {
    if (!needed[id] || traced[id].kind != Node::Kind::literal) continue;
    value_of[id] = uint32_t(value_count());
    literals_.push_back({DType::float32, traced[id].literal});
  }
  const auto use = [&](Operand operand, const Type* type) -> Use {
    const Node& node = traced[operand.node];
    const uint32_t value = value_of[operand.node];
    if (node.kind == Node::Kind::literal) {
      literals_[value - inputs_.size()].dtype = type->dtype;  // Only its users know that.
      return {value, 0, type->shape.rank() == 0 ? nullptr : std::make_shared<View>(*type)};
    }
    const Type* own =
        node.signature ? node.signature->result : traced.sources()[node.source].leaf.type;
    if (type == own && type->size > 0) return {value, uint32_t(operand.offset / type->size)};
    has_fixed_lengths_ |= !node.is_shared();
    return {value, operand.offset, std::make_shared<View>(*type)};
  };
  for (NodeId id = 0; id < size; ++id) {
    const Signature* signature = traced[id].signature;
    if (!needed[id] || !signature) continue;
    value_of[id] = uint32_t(value_count());
    Step& step = steps_.emplace_back(Step{signature->primitive, signature->attributes});
    for (size_t slot = 0; slot < signature->operands.size(); ++slot) {
      step.operands.push_back(use(traced[id].operands[slot], signature->operands[slot]));
      step.has_views |= step.operands.back().view != nullptr;
    }
  }
  for (const Ref& output : outputs) outputs_.push_back(use(output, output.type));
  rewrites.undo(0, [](Node&) {});
}

void Program::add_literals(Tape& tape, Tape::Input* values) const {
  values += inputs_.size();
  for (const auto [dtype, bits] : literals_) values++->set(tape.input(tape.literal(dtype, bits)));
}

Tape::Input Program::view_of(Tape& tape, const Tape::Input* values, const Use& use) {
  const Ref whole = values[use.value].ref();
  return tape.input({{whole.node, whole.offset + use.part_or_offset},
                     tape.signatures.intern(use.view->site, use.view->type, *whole.type->device)});
}

[[gnu::noinline]] Tape::Input Program::record_any(Tape& tape, const Tape::Input* values,
                                                  const Step& step) {
  const size_t count = step.operands.size();
  const LocalBuffer<Tape::Input> inputs(count);
  size_t slot = 0;
  do inputs[slot].set(resolve(tape, values, step.operands[slot]));
  while (++slot < count);
  const auto input_at = [&](size_t slot) { return inputs[slot]; };
  if (const Signature* known = tape.recall(step.site, count, input_at)) {
    return tape.add_node(*known, count, input_at);
  }
  const LocalBuffer<Ref> refs(count);
  for (slot = 0; slot < count; ++slot) refs[slot] = inputs[slot].ref();
  return tape.input(
      tape.record(step.primitive, step.attributes, {refs.data(), count}, step.site).first);
}

void Program::record(Tape& tape, Tape::Input* values) const {
  Tape::Input* result = values + inputs_.size() + literals_.size();
  for (const Step& step : steps_) {
    const auto input_at =
        [values, uses = step.operands.data()](size_t slot)
            __attribute__((always_inline)) { return part_of(values, uses[slot]); };
    const auto record_step = [&](size_t count) __attribute__((always_inline)) {
      const Signature* known = step.has_views ? nullptr : tape.recall(step.site, count, input_at);
      if (!known) return result++->set(record_any(tape, values, step));
      result++->set(tape.add_node(*known, count, input_at));
    };
    // With a fixed number of operands, the loops unroll.
    step.operands.size() == 3 ? record_step(3) : record_step(step.operands.size());
  }
}

}  // namespace plait

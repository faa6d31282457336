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
    }
  }
  for (const Ref& output : outputs) outputs_.push_back(use(output, output.type));
  rewrites.undo(0, [](Node&) {});
}

void Program::add_literals(Tape& tape, Ref* values) const {
  values += inputs_.size();
  for (const auto [dtype, bits] : literals_) *values++ = tape.literal(dtype, bits);
}

[[gnu::flatten]] void Program::record(Tape& tape, Ref* values) const {
  Ref* result = values + inputs_.size() + literals_.size();
  for (const Step& step : steps_) {
    // With a fixed number of operands, the loops unroll.
    const auto record_step = [&](auto refs) __attribute__((always_inline)) {
#pragma GCC unroll 3
      for (size_t slot = 0, end = refs.size(); slot < end; ++slot) {
        const Use& use = step.operands[slot];
        refs[slot] = values[use.value];
        if (!use.is_whole()) refs[slot] = resolve(tape, values, use);
      }
      *result++ = tape.record_at(step.site, step.primitive, step.attributes, refs);
    };
    if (const size_t count = step.operands.size(); count == 3) {
      std::array<Ref, 3> refs;
      record_step(std::span(refs));
    } else {
      const LocalBuffer<Ref> refs(count);
      record_step(std::span(refs.data(), count));
    }
  }
}

}  // namespace plait

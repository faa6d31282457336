#include "ops/elementwise.h"
#include "passes/passes.h"

namespace plait {
namespace {

// The signature of `outer` with `inner` computed in place of its operand at `slot`, or null.
[[gnu::noinline]] const Signature* fused_signature(Tape& tape, const Signature& outer, size_t slot,
                                                   const Signature& inner) {
  // Otherwise `inner` would be computed several times over, or has been reshaped.
  if (inner.result != outer.operands[slot] || inner.result->shape != outer.result->shape) {
    return nullptr;
  }
  // The fused node has one rule for broadcasting. The rule of a node with one operand is unused.
  const Signature& decides = outer.arity > 1 ? outer : inner;
  if (inner.arity > 1 && inner.attributes != decides.attributes) return nullptr;
  const auto primitive = Elementwise::fused(outer.primitive, slot, inner.primitive);
  if (!primitive) return nullptr;
  std::vector<uint64_t> words;
  for (size_t at = 0; at < outer.arity; ++at) {
    if (at != slot) words.push_back(Signatures::Key::word(outer, at));
    for (size_t k = 0; at == slot && k < inner.arity; ++k) {
      words.push_back(Signatures::Key::word(inner, k));
    }
  }
  return &tape.signatures.get(primitive, decides.attributes, words);
}

bool is_fusable(const Node& node) {
  return node.state == Node::State::pending && node.signature->fusable;
}

void absorb_operands(Rewrites& rewrites, Node& root, NodeId first) {
  Tape& tape = rewrites.tape;
  const Signature* signature = root.signature;
  std::array<Operand, Tiling::most_arrays> operands;
  std::array<Node*, Elementwise::most_calls> absorbed;
  size_t absorbed_count = 0;
  for (size_t slot = 0; slot < signature->arity; ++slot) operands[slot] = root.operands[slot];
  for (size_t slot = 0; slot < signature->arity;) {
    Node& input = tape[operands[slot].node];
    const Signature* fused = nullptr;
    if (input.uses == 1 && is_removable(input) && is_fusable(input) &&
        operands[slot].node >= first) {
      fused = combination(*signature, slot, *input.signature, [&] {
        return fused_signature(tape, *signature, slot, *input.signature);
      });
    }
    if (!fused) {
      ++slot;
      continue;
    }
    const std::span<const Operand> inner = input.inputs();
    for (size_t at = signature->arity; --at > slot;) {
      operands[at + inner.size() - 1] = operands[at];
    }
    for (size_t k = 0; k < inner.size(); ++k) operands[slot + k] = inner[k];
    absorbed[absorbed_count++] = &input;
    signature = fused;
  }
  if (absorbed_count == 0) return;
  rewrites.replace(root, *signature, {operands.data(), signature->arity});
  for (Node* node : std::span(absorbed.data(), absorbed_count)) rewrites.remove(*node);
}

}  // namespace

// From the last node back, so that each run is gathered once, by the node at its end.
[[gnu::flatten]] void fuse_elementwise(Rewrites& rewrites, NodeRange range) {
  for (NodeId id = range.end; id-- > range.first;) {
    Node& node = rewrites.tape[id];
    if (is_fusable(node)) absorb_operands(rewrites, node, range.first);
  }
}

}  // namespace plait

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
  std::vector<uint64_t> words = outer.words;
  words.insert(words.erase(words.begin() + slot), inner.words.begin(), inner.words.end());
  return &tape.signatures.get(primitive, decides.attributes, words);
}

bool is_fusable(const Node& node) {
  return node.state == Node::State::pending && node.signature->fusable;
}

[[gnu::noinline, gnu::flatten]] void absorb_operands(Rewrites& rewrites, Node& root, NodeId first) {
  const Paged<Node>::Index nodes = rewrites.tape.nodes().index();
  const Signature* signature = root.signature;
  // Those that stay are at the front, and those that are yet to be looked at are at the back.
  Operand operands[Tiling::most_arrays];
  Operand *kept = operands, *next = std::end(operands);
  const auto add_inputs = [&](const Node& node) {
    for (size_t slot = node.signature->arity; slot-- > 0;) *--next = node.operands[slot];
  };
  Node* absorbed[Elementwise::most_calls];
  Node** absorbed_end = absorbed;
  for (add_inputs(root); next != std::end(operands);) {
    const Operand operand = *next++;
    Node& input = nodes[operand.node];
    const size_t slot = kept - operands;
    const Signature* fused = nullptr;
    if (is_fusable(input) && input.uses == 1 && is_removable(input) && operand.node >= first) {
      fused = combination(*signature, slot, *input.signature, [&, signature] {
        return fused_signature(rewrites.tape, *signature, slot, *input.signature);
      });
    }
    if (fused) {
      add_inputs(input);
      *absorbed_end++ = &input;
      signature = fused;
    } else {
      *kept++ = operand;
    }
  }
  if (absorbed_end == absorbed) return;
  Operand* stored = rewrites.replace(root, *signature);
  for (const Operand* operand = operands; operand != kept;) *stored++ = *operand++;
  for (Node* node : std::span(absorbed, absorbed_end)) rewrites.remove(*node);
}

}  // namespace

// From the last node back, so that each run is gathered once, by the node at its end.
[[gnu::flatten]] void fuse_elementwise(Rewrites& rewrites, NodeRange range) {
  rewrites.tape.nodes().for_each_reversed(range.first, range.end, [&](NodeId, Node& node) {
    if (is_fusable(node)) absorb_operands(rewrites, node, range.first);
  });
}

}  // namespace plait

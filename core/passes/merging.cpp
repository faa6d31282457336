#include "ops/matrix_product.h"
#include "passes/passes.h"

namespace plait {
namespace {

constexpr size_t most_merged = 8;

// Whether it is a product of one input with parameters. Empty results could not be told apart.
bool is_candidate(const Signature& signature) {
  return signature.only_varying_slot && !signature.shares_computed_operand &&
         signature.elements > 0;
}

// The signature of `merged`, whose first product is `first`, with `next` as one more. Or null.
[[gnu::noinline]] const Signature* merged_signature(Tape& tape, const Signature& first,
                                                    const Signature& merged,
                                                    const Signature& next) {
  if (!is_candidate(first) || !is_candidate(next) || first.primitive != next.primitive ||
      first.operands != next.operands || first.only_varying_slot != next.only_varying_slot ||
      merged.parts == most_merged || (merged.parts + 1) * first.result->size > Shape::max_size) {
    return nullptr;
  }
  std::vector<uint64_t> words = merged.words;
  for (size_t slot = 0; slot < next.arity; ++slot) {
    if (slot != next.only_varying_slot) words.push_back(next.words[slot]);
  }
  const int64_t attributes[] = {int64_t(merged.parts)};
  return &tape.signatures.get(first.primitive, attributes, words);
}

// Merges the products that directly follow node `id` into it.
//
// Products of one input that lie further apart are left alone. They usually belong to different
// layers, and one of them would lose the larger batch that it could have waited for.
[[gnu::noinline]] void absorb_neighbours(Rewrites& rewrites, NodeId id, NodeId end) {
  Tape& tape = rewrites.tape;
  Node& node = tape[id];
  const Signature &first = *node.signature, *signature = &first;
  const size_t input_slot = *first.only_varying_slot;
  std::array<Node*, most_merged> merged{&node};
  for (NodeId next_id = id + 1; next_id < end; ++next_id) {
    Node& next = tape[next_id];
    if (!next.signature || next.state == Node::State::removed) continue;
    if (next.signature->only_varying_slot != input_slot || next.signature->parts > 1 ||
        !is_removable(next) || next.operands[input_slot] != node.operands[input_slot]) {
      break;
    }
    const Signature* wider = combination(*signature, 0, *next.signature, [&] {
      return merged_signature(tape, first, *signature, *next.signature);
    });
    if (!wider) break;
    merged[signature->parts] = &next;
    signature = wider;
  }
  if (signature == &first) return;

  const Operand* own_operands = node.operands;
  Operand* operand = rewrites.replace(node, *signature);
  for (size_t part = 0; part < signature->parts; ++part) {
    const Operand* own = part == 0 ? own_operands : merged[part]->operands;
    for (size_t slot = 0; slot < first.arity; ++slot) {
      if (part == 0 || slot != input_slot) *operand++ = own[slot];
    }
  }
  for (size_t part = 1; part < signature->parts; ++part) {
    node.uses += merged[part]->uses;
    node.needs_gradient |= merged[part]->needs_gradient;
    --tape[node.operands[input_slot].node].uses;
    rewrites.remove(*merged[part], {id, uint32_t(part * first.result->size)});
  }
}

}  // namespace

void merge_products(Rewrites& rewrites, NodeRange range) {
  // The last node that will run, if it is a product that could merge.
  const Node* previous = nullptr;
  NodeId previous_id = 0;
  rewrites.tape.nodes().for_each(range.first, range.end, [&](NodeId id, const Node& node) {
    if (node.state != Node::State::pending) return;
    const std::optional<size_t>& slot = node.signature->only_varying_slot;
    if (!slot) return void(previous = nullptr);
    if (previous && previous->operands[*slot] == node.operands[*slot]) {
      absorb_neighbours(rewrites, previous_id, range.end);
    }
    const bool can_merge = node.signature->parts == 1 && node.state == Node::State::pending;
    previous = can_merge ? &node : nullptr, previous_id = id;
  });
}

}  // namespace plait

// Common-subexpression elimination, near the leaves of the graph, where repeats are likely.
#include "passes/passes.h"

namespace plait {
namespace {

// How many operations from the parameters and the literals a node may be, and still be compared.
constexpr uint8_t deepest = 5, too_deep = deepest + 1;

class RepeatFinder {
 public:
  RepeatFinder(Rewrites& rewrites, NodeRange range)
      : rewrites_(rewrites),
        tape_(rewrites.tape),
        first_(range.first),
        depths_(range.end - first_),
        seen_(std::min<size_t>((range.end - first_) / 4, 1 << 13)) {}

  void visit(NodeId id) {
    Node& node = tape_[id];
    uint8_t& depth = depths_[id - first_];
    depth = too_deep;
    if (node.state != Node::State::pending) return;
    const uint8_t operands_depth = follow_operands(node);
    if (operands_depth >= deepest || !is_removable(node) || !node.signature->pure) return;
    depth = operands_depth + 1;

    uint64_t hash = hash_step(0, reinterpret_cast<uintptr_t>(node.signature));
    for (Operand operand : node.inputs()) hash = hash_step(hash, identity(operand));
    const NodeId original =
        seen_.find(hash, [&](NodeId other) { return same(node, tape_[other]); });
    if (original == HashIndex::absent) return seen_.insert(hash, id);
    tape_[original].uses += node.uses;
    for (Operand operand : node.inputs()) --tape_[operand.node].uses;
    rewrites_.remove(node, {original, 0});
  }

 private:
  // Points the node at the new places of operands that have moved. Gives the deepest one's depth.
  uint8_t follow_operands(Node& node) {
    uint8_t depth = 0;
    bool copied = false;
    for (size_t slot = 0, count = node.inputs().size(); slot < count; ++slot) {
      Operand operand = node.operands[slot];
      const Node* input = &tape_[operand.node];
      while (input->state == Node::State::removed) {
        if (!std::exchange(copied, true)) rewrites_.replace(node, *node.signature, node.inputs());
        operand = {input->moved_to.node, input->moved_to.offset + operand.offset};
        node.operands[slot] = operand;
        input = &tape_[operand.node];
      }
      if (input->is_shared() || input->kind == Node::Kind::literal) continue;
      depth = std::max(depth, operand.node < first_ ? too_deep : depths_[operand.node - first_]);
    }
    return depth;
  }

  uint64_t identity(Operand operand) const {
    const Node& node = tape_[operand.node];
    return node.kind == Node::Kind::literal ? uint64_t(node.literal)
                                            : std::bit_cast<uint64_t>(operand);
  }

  bool same(const Node& a, const Node& b) const {
    return a.signature == b.signature &&
           std::ranges::equal(a.inputs(), b.inputs(), [&](Operand x, Operand y) {
             return tape_[x.node].kind == tape_[y.node].kind && identity(x) == identity(y);
           });
  }

  Rewrites& rewrites_;
  Tape& tape_;
  NodeId first_;
  LocalBuffer<uint8_t> depths_;
  HashIndex seen_;
};

}  // namespace

[[gnu::flatten]] void eliminate_repeats(Rewrites& rewrites, NodeRange range) {
  RepeatFinder finder(rewrites, range);
  for (NodeId id = range.first; id < range.end; ++id) finder.visit(id);
}

}  // namespace plait

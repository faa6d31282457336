// Common-subexpression elimination, near the leaves of the graph, where repeats are likely.
#include "passes/passes.h"

namespace plait {
namespace {

// How many operations from the parameters and the literals a node may be, and still be compared.
constexpr uint8_t deepest = 5, too_deep = deepest + 1;
// Stands for the depth of a node that has been removed.
constexpr uint8_t moved = too_deep + 1;

class RepeatFinder {
 public:
  RepeatFinder(Rewrites& rewrites, NodeRange range)
      : rewrites_(rewrites),
        tape_(rewrites.tape),
        first_(range.first),
        depths_(range.end - first_),
        seen_(std::min<size_t>((range.end - first_) / 2, 1 << 13)) {}

  void visit(NodeId id) {
    Node& node = tape_[id];
    visited_count_ = id - first_;
    depths_[visited_count_] = node.state == Node::State::pending   ? visit_pending(id, node)
                              : node.state == Node::State::removed ? moved
                                                                   : fixed_depth(node);
  }

 private:
  // Gives its depth.
  uint8_t visit_pending(NodeId id, Node& node) {
    uint8_t depth = deepest_operand(node);
    if (depth == moved) depth = follow_operands(node);
    // A copy between devices costs so much that it is worth comparing at any depth.
    const bool is_compared = depth < deepest || node.signature->is_transfer;
    if (!is_compared || !is_removable(node) || !node.signature->pure) return fixed_depth(node);
    return remove_if_repeat(id, node) ? moved : std::min(depth, deepest) + 1;
  }

  // Of a node that is not compared with others.
  static uint8_t fixed_depth(const Node& node) {
    return node.is_shared() || node.kind == Node::Kind::literal ? 0 : too_deep;
  }

  // A node before the range cannot have moved, since a tensor of it was held. One that is yet to be
  // visited is a parameter of a merged product.
  uint8_t depth_of(NodeId id) const {
    const uint32_t place = id - first_;  // Before the range, it wraps around to a large number.
    return place < visited_count_ ? depths_[place] : fixed_depth(tape_[id]);
  }

  uint8_t deepest_operand(const Node& node) const {
    uint8_t depth = 0;
    for (Operand operand : node.inputs()) depth = std::max(depth, depth_of(operand.node));
    return depth;
  }

  // Points the node at the new places of operands that have moved. Gives the deepest one's depth.
  uint8_t follow_operands(Node& node) {
    rewrites_.replace(node, *node.signature, node.inputs());
    uint8_t greatest = 0, depth;
    for (Operand& operand : node.inputs()) {
      while ((depth = depth_of(operand.node)) == moved) {
        const Operand to = tape_[operand.node].moved_to;
        operand = {to.node, to.offset + operand.offset};
      }
      greatest = std::max(greatest, depth);
    }
    return greatest;
  }

  bool remove_if_repeat(NodeId id, Node& node) {
    uint64_t hash = hash_step(0, reinterpret_cast<uintptr_t>(node.signature));
    for (Operand operand : node.inputs()) hash = hash_step(hash, identity(operand));
    const NodeId original =
        seen_.find(hash, [&](NodeId other) { return same(node, tape_[other]); });
    if (original == HashIndex::absent) return seen_.insert(hash, id), false;
    tape_[original].uses += node.uses;
    for (Operand operand : node.inputs()) --tape_[operand.node].uses;
    rewrites_.remove(node, {original, 0});
    return true;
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
  uint32_t visited_count_ = 0;
  LocalBuffer<uint8_t> depths_;
  HashIndex seen_;
};

}  // namespace

[[gnu::flatten]] void eliminate_repeats(Rewrites& rewrites, NodeRange range) {
  RepeatFinder finder(rewrites, range);
  for (NodeId id = range.first; id < range.end; ++id) finder.visit(id);
}

}  // namespace plait

// Common-subexpression elimination, near the leaves of the graph, where repeats are likely.
#include "passes/passes.h"

namespace plait {
namespace {

// How many operations from the parameters and the literals a node may be, and still be compared.
constexpr uint8_t deepest = 5, too_deep = deepest + 1;
// Stands for the depth of a node that has been removed.
constexpr uint8_t moved = too_deep + 1;

// Of a node that is not compared with others.
uint8_t fixed_depth(const Node& node) {
  return node.is_shared() || node.kind == Node::Kind::literal ? 0 : too_deep;
}

// A copy between devices costs so much that it is worth comparing at any depth.
bool is_compared(const Node& node, uint8_t depth) {
  return depth < deepest || node.signature->is_transfer;
}

struct RepeatFinder {
  // Gives the node's depth.
  uint8_t visit(NodeId id, Node& node) const {
    if (node.state == Node::State::removed) return moved;
    if (node.state != Node::State::pending) return fixed_depth(node);
    uint8_t depth = 0;
    for (Operand operand : node.varying_inputs()) depth = std::max(depth, depth_of(operand.node));
    return depth == moved || is_compared(node, depth) ? compare(id, node, depth)
                                                      : fixed_depth(node);
  }

  [[gnu::noinline, gnu::flatten]] uint8_t compare(NodeId id, Node& node, uint8_t depth) const {
    if (depth == moved) depth = follow_operands(node);
    if (!is_compared(node, depth) || !is_removable(node) || !node.signature->pure) {
      return fixed_depth(node);
    }
    return remove_if_repeat(id, node) ? moved : std::min(depth, deepest) + 1;
  }

  // A node before the range cannot have moved, since a tensor of it was held.
  uint8_t depth_of(NodeId id) const {
    return id >= first ? depths[id - first] : fixed_depth(nodes[id]);
  }

  // Points the node at the new places of operands that have moved. Gives the deepest one's depth.
  uint8_t follow_operands(Node& node) const {
    const std::span<const Operand> before = node.inputs();
    Operand* after = rewrites.replace(node, *node.signature);
    uint8_t greatest = 0, depth;
    for (Operand operand : before) {
      while ((depth = depth_of(operand.node)) == moved) {
        const Operand to = nodes[operand.node].moved_to;
        operand = {to.node, to.offset + operand.offset};
      }
      greatest = std::max(greatest, depth);
      *after++ = operand;
    }
    return greatest;
  }

  bool remove_if_repeat(NodeId id, Node& node) const {
    uint64_t mixed = reinterpret_cast<uintptr_t>(node.signature);
    for (Operand operand : node.varying_inputs()) mixed = hash_step(mixed, identity(operand));
    const NodeId original =
        seen.find_or_insert(mixed, id, [&](NodeId other) { return same(node, nodes[other]); });
    if (original == HashIndex::absent) return false;
    nodes[original].uses += node.uses;
    for (Operand operand : node.inputs()) --nodes[operand.node].uses;
    rewrites.remove(node, {original, 0});
    return true;
  }

  uint64_t identity(Operand operand) const {
    const Node& node = nodes[operand.node];
    return node.kind == Node::Kind::literal ? uint64_t(node.literal)
                                            : std::bit_cast<uint64_t>(operand);
  }

  bool same(const Node& a, const Node& b) const {
    if (a.signature != b.signature) return false;
    for (size_t slot = a.signature->first_varying; slot < a.signature->end_of_varying; ++slot) {
      if (a.operands[slot] == b.operands[slot]) continue;
      const Node &x = nodes[a.operands[slot].node], &y = nodes[b.operands[slot].node];
      if (x.kind != Node::Kind::literal || y.kind != x.kind || x.literal != y.literal) return false;
    }
    return true;
  }

  Rewrites& rewrites;
  const Paged<Node>::Index nodes;
  const NodeId first;
  const uint8_t* const depths;
  HashIndex& seen;
};

}  // namespace

[[gnu::flatten]] void eliminate_repeats(Rewrites& rewrites, NodeRange range) {
  const size_t count = range.end - range.first;
  // An operand that is yet to be visited is a parameter of a merged product, whose depth is 0.
  const LocalBuffer<uint8_t> buffer(count);
  uint8_t* const depths = buffer.data();
  std::memset(depths, 0, count);
  HashIndex seen(std::min<size_t>(count / 3, 1 << 13));
  const RepeatFinder finder{rewrites, rewrites.tape.nodes().index(), range.first, depths, seen};
  rewrites.tape.nodes().for_each(range.first, range.end, [&](NodeId id, Node& node) {
    depths[id - range.first] = finder.visit(id, node);
  });
}

}  // namespace plait

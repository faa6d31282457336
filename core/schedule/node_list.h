#pragma once

#include "graph/tape.h"

namespace plait {

// Some of a tape's nodes, each after those of its operands that are listed too.
class NodeList {
 public:
  explicit NodeList(const Tape& tape) : tape_(tape) {}

  // The computed nodes from `first` on, and before `end`, that `wanted` accepts.
  void select_from(NodeId first, auto wanted, NodeId end = no_node) {
    restart();
    end = std::min(end, NodeId(tape_.size()));
    for (NodeId id = first; id < end; ++id) {
      if (const Node& node = tape_[id]; node.signature && wanted(node)) add(id);
    }
  }

  // The roots and what they depend on, leaves included, without passing a node that is not wanted.
  void select_ancestors(std::span<const NodeId> roots, bool (*wanted)(const Node&));

  size_t size() const { return size_; }
  NodeId operator[](size_t position) const { return ids_[position]; }
  // At least `size()` if the node is not listed.
  uint32_t position_of(NodeId id) const { return marks_[id] - first_mark_; }
  bool contains(NodeId id) const { return position_of(id) < size_; }
  size_t operand_count() const { return operand_count_; }

 private:
  void restart();
  void add(NodeId id) {
    marks_[id] = first_mark_ + size_;
    ids_[size_++] = id;
    if (const Signature* signature = tape_[id].signature) operand_count_ += signature->arity;
  }

  const Tape& tape_;
  Growing<NodeId> ids_;
  // By node. Each list counts on from the last one's marks, so starting one clears nothing.
  Growing<uint32_t> marks_;
  uint32_t first_mark_ = 1, size_ = 0;
  size_t operand_count_ = 0;
};

}  // namespace plait

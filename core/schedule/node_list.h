#pragma once

#include "graph/tape.h"

namespace plait {

// Some of a tape's nodes, each after those of its operands that are listed too.
class NodeList {
 public:
  static constexpr uint32_t absent = UINT32_MAX;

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

  size_t size() const { return ids_.size(); }
  NodeId operator[](size_t position) const { return ids_[position]; }
  uint32_t position_of(NodeId id) const {
    const uint32_t position = positions_[id];
    return position < ids_.size() && ids_[position] == id ? position : absent;
  }
  size_t operand_count() const { return operand_count_; }

 private:
  void restart();
  void add(NodeId id) {
    ids_.reserve_more(1);
    positions_[id] = uint32_t(ids_.size());
    ids_.append(id);
    if (const Signature* signature = tape_[id].signature)
      operand_count_ += signature->operands.size();
  }

  const Tape& tape_;
  Paged<NodeId> ids_;
  // By node. An entry counts only if `ids_` agrees, so starting a new list clears nothing.
  Paged<uint32_t> positions_;
  size_t operand_count_ = 0;
};

}  // namespace plait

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
    NodeId* const ids = ids_.data();
    uint32_t* const marks = marks_.data();
    size_t size = 0, operands = 0;
    tape_.nodes().for_each(first, std::min<size_t>(end, tape_.size()),
                           [&, first_mark = first_mark_](NodeId id, const Node& node) {
                             if (!wanted(node) || !node.signature) return;
                             marks[id] = uint32_t(first_mark + size);
                             ids[size++] = id;
                             operands += node.signature->arity;
                           });
    size_ = uint32_t(size), operand_count_ = operands;
  }

  // The roots and what they depend on, leaves included, without passing a node that is not wanted.
  void select_ancestors(std::span<const NodeId> roots, bool (*wanted)(const Node&));

  size_t size() const { return size_; }
  NodeId operator[](size_t position) const { return ids_[position]; }
  const NodeId* data() const { return ids_.data(); }
  // Gives a function from a node to its position, which is at least `size()` if it is not listed.
  auto positions() const {
    return [marks = marks_.data(), first = first_mark_](NodeId id) { return marks[id] - first; };
  }
  bool contains(NodeId id) const { return positions()(id) < size_; }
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

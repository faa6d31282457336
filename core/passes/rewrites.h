// The changes that the passes make to a tape, kept so that they can be undone.
//
// A pass removes only nodes that the user holds no tensor of, so nobody can ask for their values
// or gradients, and no later node can use them.
#pragma once

#include <functional>

#include "graph/tape.h"

namespace plait {

// The nodes from `first` up to `end`.
struct NodeRange {
  NodeId first, end;
};

class Rewrites {
  // What a node was before.
  struct Change {
    void swap() {
      std::swap(node->signature, signature);
      std::swap(node->operands, operands);
      node->size = node->signature->elements;
    }

    Node* node;
    const Signature* signature;
    Operand* operands;
  };

 public:
  explicit Rewrites(Tape& tape) : tape(tape) {}

  // Makes the changes to one range of nodes, as one round.
  void round(NodeRange range, auto make_changes) {
    rounds_.push_back({range, log_.size(), operands_.mark()});
    const size_t removed_before = removed_count;
    make_changes();
    if (removed_count == removed_before && log_.size() == rounds_.back().log_size)
      rounds_.pop_back();
  }

  // Gives a node another signature, and gives room for its new operands, which the caller fills at
  // once. Its first result must keep its value.
  [[gnu::always_inline]] Operand* replace(Node& node, const Signature& signature) {
    Operand* operands = operands_.allocate(signature.arity);
    log_.append({&node, node.signature, node.operands});
    node.signature = &signature, node.size = signature.elements;
    return node.operands = operands;
  }

  void remove(Node& node, Operand moved_to = {no_node, 0}) {
    node.state = Node::State::removed;
    node.moved_to = moved_to;
    ++removed_count;
  }

  // Undoes every round that reached node `first` or a later one, and gives the first node that they
  // covered. Each changed node is passed to `discard_value`, and is pending afterwards.
  NodeId undo(NodeId first, const std::function<void(Node&)>& discard_value);

  // Gives up the means to undo. No node may still have operands that `replace` gave it.
  void drop_log() {
    rounds_.clear();
    log_.clear();
    operands_.clear();
  }

  // For a scope, each node has the signature and the operands that it was recorded with.
  class AsRecorded {
   public:
    explicit AsRecorded(Rewrites& rewrites) : log_(rewrites.log_) {
      for (size_t at = log_.size(); at-- > 0;) log_[at].swap();
    }
    ~AsRecorded() {
      for (size_t at = 0; at < log_.size(); ++at) log_[at].swap();
    }
    AsRecorded(const AsRecorded&) = delete;

   private:
    Paged<Change>& log_;
  };

  Tape& tape;
  size_t removed_count = 0;

 private:
  struct Round {
    NodeRange range;
    size_t log_size;
    Stack<Operand>::Mark mark;
  };

  std::vector<Round> rounds_;
  Paged<Change> log_;
  Stack<Operand> operands_;
};

}  // namespace plait

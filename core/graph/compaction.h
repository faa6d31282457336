// Garbage collection for a tape without gradients, so that its memory follows what is live.
#pragma once

#include <functional>

#include "graph/tape.h"

namespace plait {

// Copies the nodes that can still be reached to the start of the tape, in order, and drops the
// rest. A node is reached through a tensor, as a shared node, or as a failed node's operand.
class Compaction {
 public:
  // Finds what survives. The tape must have no pending node.
  explicit Compaction(Tape& tape);

  // The survivors' ids before compaction. A survivor's place in this list is its id afterwards.
  const std::vector<NodeId>& survivors() const { return survivors_; }
  bool keeps_failed_nodes() const { return keeps_failed_nodes_; }

  // Calls `release` for each node that goes. If this throws, the tape is unchanged.
  void apply(const std::function<void(Node&)>& release);

 private:
  bool is_root(NodeId id) const;
  void copy_nodes();
  void copy_sources();
  void renew_signatures();

  Tape& tape_;
  std::vector<NodeId> survivors_;
  std::vector<NodeId> new_ids_;  // By old id, or no_node.
  bool keeps_failed_nodes_ = false;
  bool moves_shared_nodes_ = false;

  // The compacted copies, which will take the place of the tape's own.
  Paged<Node> nodes_;
  Stack<Operand> operands_;
  std::vector<Tape::Source> sources_;
  HashIndex source_index_;
  size_t constant_bytes_ = 0;

  Signatures old_signatures_;
};

// Asks for a compaction once a tape has doubled, which keeps the cost for each node constant.
class CompactionTrigger {
 public:
  // Call it after each evaluation. The first is never due, since most graphs have no second.
  bool is_due(const Tape& tape) {
    return !tape.with_gradients && std::exchange(has_evaluated_, true) &&
           (tape.size() > 2 * nodes_ + spare_nodes ||
            tape.constant_bytes() > 2 * constant_bytes_ + spare_bytes);
  }
  void restart(const Tape& tape) {
    nodes_ = tape.size();
    constant_bytes_ = tape.constant_bytes();
  }

 private:
  static constexpr size_t spare_nodes = 1024, spare_bytes = 256 << 10;

  bool has_evaluated_ = false;
  size_t nodes_ = 0;
  size_t constant_bytes_ = 0;
};

}  // namespace plait

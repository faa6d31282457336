#pragma once

#include <functional>
#include <queue>

#include "graph/arenas.h"
#include "schedule/scheduler.h"

namespace plait {

// Frees the values of marked nodes once a pass has used them, and computes them again when they are
// next needed. Such a node stays ready, but has no value meanwhile.
//
// The nodes stay on the tape, with their operands and their random keys. So computing them again
// runs no Python, reads the same weights, and batches like any other work.
class Recomputation {
 public:
  // `compute` runs one batch forward, and then calls `note_computed`.
  using Compute = std::function<void(std::span<const NodeId>)>;
  Recomputation(Tape& tape, Arenas& arenas, bool batching, Compute compute)
      : tape_(tape),
        arenas_(arenas),
        compute_(std::move(compute)),
        missing_(tape),
        scheduler_(tape, batching) {}

  // Marks the nodes from `first` on, but for the block's results.
  void mark(NodeId first, std::span<const NodeId> results);
  void truncate(NodeId length) { last_use_.resize(std::min<size_t>(last_use_.size(), length)); }

  // A pass over the schedule starts. It calls `advance` after each batch.
  void start(const Schedule& schedule, bool in_reverse);
  void advance() { ++step_; }
  void note_computed(std::span<const NodeId> batch);
  // Frees the values that the rest of the pass does not read.
  void free_spent();
  // The size of the values that have been computed since then.
  size_t new_bytes() const { return new_bytes_; }

  // Whether any of these nodes, or of their operands, has been freed.
  bool lacks_values(std::span<const NodeId> batch) const;
  void restore(std::span<const NodeId> batch);
  static bool is_freed(const Node& node) {
    return node.signature && node.state == Node::State::ready && !node.value;
  }

 private:
  using Step = uint64_t;  // Counts batches, over all passes.
  using Entry = std::pair<Step, NodeId>;
  static constexpr Step unmarked = 0;

  bool is_marked(NodeId id) const { return id < last_use_.size() && last_use_[id] != unmarked; }
  bool may_free(const Node& node) const;

  Tape& tape_;
  Arenas& arenas_;
  Compute compute_;
  NodeList missing_;
  Scheduler scheduler_;
  std::vector<Step> last_use_;                                           // By node.
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> live_;  // Those that have values.
  Step step_ = 1, next_pass_ = 2;
  size_t new_bytes_ = 0;
};

}  // namespace plait

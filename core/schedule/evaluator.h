#pragma once

#include "graph/arenas.h"
#include "graph/compaction.h"
#include "passes/rewrites.h"
#include "schedule/backward.h"

namespace plait {

// Computes a tape's values, each once, and owns them: it rewrites what is pending, schedules it,
// and has each batch's primitive lower it to commands.
//
// A node that fails (on an index out of range, say) spoils only the nodes that depend on it.
// Reading one of those runs the failed node again, so that each reader gets its error anew.
class Evaluator {
 public:
  struct Settings {
    bool batching = true;
    bool passes = true;
  };
  struct Counts {
    size_t nodes = 0;
    size_t kernel_calls = 0;
  };

  Evaluator(Tape& tape, std::shared_ptr<Pool> pool, Settings settings);

  // Runs the passes on the nodes that they have not seen yet.
  void rewrite();
  // Runs everything that is pending.
  void evaluate();
  // Makes the node ready, or throws the reason why it cannot be.
  void compute(NodeId id);
  // Hands over the buffer of a ready tensor that will not be read again. The block is empty unless
  // the tensor has nearly all of one to itself.
  Block take_value(const Ref& ref);
  GradientResult backward(const GradientRequest& request);
  // Throws unless the graph can still give gradients.
  void require_gradients() const;

  // Makes every node pending again.
  void forget();
  void truncate(NodeId length);
  // Both of those begin with this check.
  void require_kept_values() const;
  // Whether the graph is so small that emptying it is quicker than making another, and holds
  // little.
  bool worth_reusing() const;
  // Empties the tape, and frees its values. It keeps one slab for the next ones.
  void restart();
  // Brings back the nodes that the passes have removed, and runs no more passes.
  void undo_passes();
  // Brings back those from `first` on, and any others that were removed at the same time.
  void undo_rewrites(NodeId first);
  // The nodes from `first` on are a block whose inner values are not to be kept.
  void recompute(NodeId first, std::span<const NodeId> results);

  // Applies a compaction, and frees the values of the nodes that it drops. None may be pending.
  void compact(Compaction& compaction);

  Rewrites::AsRecorded as_recorded() { return Rewrites::AsRecorded(rewrites_); }
  // Whether the roots are computed in floats from some constant that was recorded from `first` on.
  bool uses_constant_from(NodeId first, std::span<const NodeId> roots);
  bool any_depends_on(std::span<const NodeId> nodes, std::span<const NodeId> targets);
  // Calls use(schedule) with batches for the whole tape, as it was recorded.
  void with_recorded_schedule(const std::function<void(const Schedule&)>& use);

  // The user has dropped a tensor of this node.
  void drop_handle(NodeId id) {
    Node& node = tape_[id];
    if (--node.handles == 0 && !tape_.with_gradients) recycle_if_unused(node);
  }

  bool has_pending() const { return first_pending_ < tape_.size(); }
  size_t pending_work() const { return tape_.work() - work_done_; }
  Counts counts() const { return {counts_.nodes + rewrites_.removed_count, counts_.kernel_calls}; }
  // Whether a node has failed for lack of memory since this was last asked.
  bool take_memory_shortage() { return std::exchange(ran_out_of_memory_, false); }

 private:
  Schedule plan_pending(NodeId end);
  size_t run(std::span<NodeId> batch);
  void mark_failed(Node& node);
  size_t attempt(std::span<const NodeId> batch, bool reporting);
  void check_indices_on(Device& device) const;
  void refuse_weights(std::span<Node* const> nodes) const;
  void recycle_spent(std::span<Node* const> computed);
  void refuse_lost_weights(std::span<const NodeId> roots);
  NodeId failed_input(NodeId id) const;
  void retry(NodeId failed);
  void recycle_if_unused(Node& node);
  void abandon(Node& failed);
  void recycle(Node& node);
  void discard_value(Node& node);

  Tape& tape_;
  std::shared_ptr<Pool> pool_;
  Settings settings_;
  Arenas arenas_;
  Rewrites rewrites_;
  NodeList selected_;
  Scheduler scheduler_;
  std::unique_ptr<Recomputation> recomputation_;  // Null until a block is marked.
  List<Node*> members_;
  // If one evaluation computed the whole tape, the first backward pass follows its schedule.
  std::optional<Schedule> forward_schedule_;
  NodeId first_pending_ = 0;
  NodeId first_unrewritten_ = 0;
  bool any_failed_ = false, has_undone_passes_ = false;
  bool ran_out_of_memory_ = false;
  size_t work_done_ = 0;
  Counts counts_;
};

}  // namespace plait

#pragma once

#include "memory/arena.h"
#include "schedule/batch.h"
#include "schedule/repeats.h"
#include "schedule/scheduler.h"

namespace plait {

// Computes a tape's values, each once, and owns them.
//
// A node that fails (on an index out of range, say) spoils only the nodes that depend on it.
// Reading one of those runs the culprit again, so that its error is raised anew for each reader.
class Evaluator {
 public:
  struct Counts {
    size_t nodes = 0;
    size_t kernel_calls = 0;
  };

  Evaluator(Tape& tape, std::shared_ptr<Pool> pool, bool batching);

  // Runs everything that is pending.
  void evaluate();
  const std::byte* value(Ref ref);
  std::vector<Gradient> backward(Ref loss);

  // The gradient at any one tensor, even one that no parameter leads to.
  std::shared_ptr<Array> gradient_at(Ref loss, Ref target);

  // Makes the nodes from `first` on pending again.
  void forget(NodeId first);
  void truncate(NodeId length);

  // Batches for the whole tape, however many evaluations it took.
  const Schedule& whole_schedule();

  // For a tape without gradients: one reader of the node has gone.
  void drop_reader(NodeId id) {
    Node& node = tape_[id];
    if (node.readers == 0 || --node.readers == 0) recycle_unread(node);
  }

  bool has_pending() const { return first_pending_ < tape_.size(); }
  size_t pending_work() const { return tape_.work() - work_done_; }
  Counts counts() const { return counts_; }

 private:
  void run(std::span<NodeId> batch);
  void attempt(std::span<const NodeId> batch, bool reporting);
  void check_inputs(const Node& node) const;
  NodeId failed_input(NodeId id) const;
  void prepare_backward(Ref loss);
  void retry(NodeId failed);
  void recycle_unread(Node& node);

  Tape& tape_;
  std::shared_ptr<Pool> pool_;
  Arena arena_;
  Scheduler scheduler_;
  Batch::Links links_;
  Repeats repeats_;
  Schedule whole_schedule_;
  size_t scheduled_size_ = 0;  // Of the tape that `whole_schedule_` covers.
  NodeId first_pending_ = 0;
  bool any_failed_ = false;
  size_t work_done_ = 0;
  Counts counts_;
};

}  // namespace plait

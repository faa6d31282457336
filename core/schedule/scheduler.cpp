#include "schedule/scheduler.h"

#include <queue>
#include <utility>

#include "schedule/trace.h"

namespace plait {
namespace {

constexpr uint32_t none = UINT32_MAX;

// The nodes of one signature, in their part of the schedule: run, then ready, then still empty.
struct Queue {
  const Signature* signature;
  uint32_t count = 0;
  int64_t lateness = 0;  // The sum of its nodes' depths, less their heights.
  NodeId* ready = nullptr;
  NodeId* end = nullptr;

  std::pair<bool, double> priority() const {
    return {signature->gains_from_batching, double(lateness) / count};
  }
};

struct Visit {
  uint32_t queue;   // Or none, if the node is not being scheduled.
  uint32_t depth;   // The longest path that leads to it.
  uint32_t height;  // The longest that leads from it.
  uint32_t waiting;
  uint32_t first_use;
};

struct Use {
  uint32_t user;
  union {
    uint32_t input;  // At first.
    uint32_t next;   // The input's next use, once they are linked.
  };
};

class Planner {
 public:
  Planner(const Tape& tape, NodeId first)
      : tape_(tape),
        first_(first),
        count_(uint32_t(tape.size() - first)),
        visits_(count_),
        uses_(tape.operand_count_from(first)) {}

  // The one pass over the tape itself.
  void survey(Scheduler::Nodes which, std::vector<uint32_t>& queue_of) {
    for (uint32_t at = 0; at < count_; ++at) {
      const Node& node = tape_[first_ + at];
      visits_[at] = {none, 0, 0, 0, none};
      if (!node.signature) continue;
      if (which == Scheduler::Nodes::pending && node.state != Node::State::pending) continue;
      uint32_t depth = 0, waiting = 0;
      tape_.for_each_operand(node, [&](NodeId input) {
        if (input < first_ || visits_[input - first_].queue == none) return;
        depth = std::max(depth, visits_[input - first_].depth + 1);
        uses_[use_count_ + waiting++] = {at, {input - first_}};
      });
      uint32_t& queue = queue_of[node.signature->id];
      if (queue >= queues_.size() || queues_[queue].signature != node.signature) {
        queue = uint32_t(queues_.size());
        queues_.push_back({node.signature});
      }
      visits_[at] = {queue, depth, 0, waiting, none};
      use_count_ += waiting;
    }
  }

  Schedule one_by_one() const {
    Schedule schedule{Buffer<NodeId>(count_), {}};
    for (uint32_t at = 0; at < count_; ++at) {
      schedule.nodes[at] = first_ + at;
      if (visits_[at].queue != none) schedule.batches.emplace_back(&schedule.nodes[at], 1);
    }
    return schedule;
  }

  Schedule in_batches() {
    link_uses();
    for (uint32_t at = 0; at < count_; ++at) {
      const Visit& visit = visits_[at];
      if (visit.queue == none) continue;
      ++queues_[visit.queue].count;
      queues_[visit.queue].lateness += int64_t(visit.depth) - visit.height;
    }
    Schedule schedule{Buffer<NodeId>(count_), {}};
    NodeId* next = schedule.nodes.data();
    for (Queue& queue : queues_) {
      queue.ready = queue.end = next;
      next += queue.count;
    }
    for (uint32_t at = 0; at < count_; ++at) {
      if (visits_[at].queue != none && visits_[at].waiting == 0) make_ready(at);
    }
    while (!runnable_.empty()) {
      Queue& queue = queues_[runnable_.top().second];
      runnable_.pop();
      const std::span batch = schedule.batches.emplace_back(queue.ready, queue.end);
      queue.ready = queue.end;
      for (NodeId node : batch) {
        for (uint32_t use = visits_[node - first_].first_use; use != none; use = uses_[use].next) {
          if (--visits_[uses_[use].user].waiting == 0) make_ready(uses_[use].user);
        }
      }
    }
    return schedule;
  }

 private:
  // Backwards, which gives the heights, and lists each node's users in the tape's order.
  void link_uses() {
    for (uint32_t use = use_count_; use-- > 0;) {
      Visit& input = visits_[uses_[use].input];
      input.height = std::max(input.height, visits_[uses_[use].user].height + 1);
      uses_[use].next = std::exchange(input.first_use, use);
    }
  }

  void make_ready(uint32_t at) {
    Queue& queue = queues_[visits_[at].queue];
    if (queue.ready == queue.end) runnable_.emplace(queue.priority(), visits_[at].queue);
    *queue.end++ = first_ + at;
  }

  using Entry = std::pair<std::pair<bool, double>, uint32_t>;

  const Tape& tape_;
  NodeId first_;
  uint32_t count_;
  Buffer<Visit> visits_;
  Buffer<Use> uses_;
  uint32_t use_count_ = 0;
  std::vector<Queue> queues_;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> runnable_;
};

}  // namespace

Schedule Scheduler::plan(const Tape& tape, NodeId first, Nodes which) {
  const Timed timed("scheduling", nullptr, tape.size() - first);
  queue_of_.resize(tape.signatures.size(), none);
  Planner planner(tape, first);
  planner.survey(which, queue_of_);
  return batching_ ? planner.in_batches() : planner.one_by_one();
}

}  // namespace plait

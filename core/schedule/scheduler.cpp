#include "schedule/scheduler.h"

#include <queue>
#include <utility>

#include "base/small_vector.h"
#include "graph/trace.h"

namespace plait {
namespace {

constexpr uint32_t none = UINT32_MAX;

// The nodes of one batch class. They have a stretch of the schedule, in which those that have been
// batched come first, then those that are ready, and then room for the rest.
struct Queue {
  uint32_t batch_class;
  Signature::Gain gain;
  uint32_t count = 0;
  uint32_t rank = 0;     // Of those that have ready nodes, the lowest runs next.
  int64_t lateness = 0;  // The sum of its nodes' depths, less their heights.
  NodeId* ready = nullptr;
  NodeId* end = nullptr;

  std::pair<Signature::Gain, double> priority() const { return {gain, double(lateness) / count}; }
};

struct Visit {
  uint32_t queue;
  uint32_t waiting;  // For this many of its operands.
  // The nodes on the longest path that ends with it, or 0 for a leaf. Then those after it.
  uint32_t depth, height;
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
  Planner(const Tape& tape, const NodeList& nodes, std::vector<uint32_t>& queue_of)
      : tape_(tape),
        nodes_(nodes),
        queue_of_(queue_of.data()),
        visits_(nodes.size()),
        uses_(nodes.operand_count()),
        starts_(nodes.size()) {}
  ~Planner() {
    for (const Queue& queue : queues_) queue_of_[queue.batch_class] = none;
  }

  // The one pass over the tape itself. It finds each node's queue, depth and dependencies.
  [[gnu::noinline]] void survey() {
    const Paged<Node>::Index tape = tape_.nodes().index();
    const auto position_of = nodes_.positions();
    const NodeId* const ids = nodes_.data();
    Visit* const visits = visits_.data();
    Use* next_use = uses_.data();
    for (uint32_t at = 0, count = uint32_t(nodes_.size()); at < count; ++at) {
      const Node& node = tape[ids[at]];
      if (!node.signature) {
        visits[at] = {none, 0, 0, 0, none};
        continue;
      }
      uint32_t depth = 0, waiting = 0;
      for (Operand operand : node.varying_inputs()) {
        const uint32_t input = position_of(operand.node);
        if (input >= at || visits[input].depth == 0) continue;
        depth = std::max(depth, visits[input].depth);
        next_use++->input = input, ++waiting;
      }
      if (waiting == 0) starts_[start_count_++] = at;
      uint32_t queue = queue_of_[node.signature->batch_class->id];
      if (queue == none) [[unlikely]]
        queue = add_queue(*node.signature);
      visits[at] = {queue, waiting, depth + 1, 0, none};
    }
    use_count_ = uint32_t(next_use - uses_.data());
  }

  Schedule one_by_one() const {
    Schedule schedule = empty_schedule();
    for (size_t at = 0; at < nodes_.size(); ++at) {
      if (visits_[at].queue == none) continue;
      NodeId* place = &schedule.nodes[schedule.batches.size()];
      *place = nodes_[at];
      schedule.batches.push_back({{place, 1}, visits_[at].queue});
    }
    return schedule;
  }

  Schedule in_batches() {
    link_uses();
    Schedule schedule = empty_schedule();
    NodeId* next = schedule.nodes.data();
    SmallVector<uint32_t, 32> ranked;
    for (Queue& queue : queues_) {
      queue.ready = queue.end = std::exchange(next, next + queue.count);
      ranked.push_back(uint32_t(ranked.size()));
    }
    std::ranges::sort(ranked, {},
                      [&](uint32_t at) { return std::pair(queues_[at].priority(), at); });
    for (uint32_t rank = 0; rank < ranked.size(); ++rank) queues_[ranked[rank]].rank = rank;
    for (uint32_t at : std::span(starts_.data(), start_count_)) {
      make_ready(at, queues_[visits_[at].queue]);
    }
    while (!runnable_.empty()) {
      const uint32_t number = ranked[runnable_.top()];
      runnable_.pop();
      Queue& queue = queues_[number];
      const std::span batch(std::exchange(queue.ready, queue.end), queue.end);
      schedule.batches.push_back({batch, number});
      finish(batch);
    }
    return schedule;
  }

 private:
  [[gnu::noinline]] uint32_t add_queue(const Signature& signature) {
    // Where each batch costs a launch, all kinds gain alike from waiting.
    const bool waits = signature.device->policy().save_launches;
    queues_.push_back({signature.batch_class->id, waits ? Signature::Gain::much : signature.gain});
    return queue_of_[signature.batch_class->id] = uint32_t(queues_.size() - 1);
  }

  Schedule empty_schedule() const { return {Buffer<NodeId>(nodes_.size()), queues_.size()}; }

  // Backwards, which gives the heights, and lists each node's users in the tape's order.
  [[gnu::noinline]] void link_uses() {
    Visit* const visits = visits_.data();
    Use* const uses = uses_.data();
    Queue* const queues = queues_.data();
    for (uint32_t at = uint32_t(nodes_.size()), use = use_count_; at-- > 0;) {
      const Visit visit = visits[at];
      if (visit.queue == none) continue;
      queues[visit.queue].lateness += int64_t(visit.depth) - visit.height;
      ++queues[visit.queue].count;
      for (const uint32_t first = use - visit.waiting; use != first;) {
        Visit& input = visits[uses[--use].input];
        input.height = std::max(input.height, visit.height + 1);
        uses[use] = {at, {std::exchange(input.first_use, use)}};
      }
    }
  }

  // Turns the batch's positions into nodes, and readies those that waited for it.
  [[gnu::always_inline]] void finish(std::span<NodeId> batch) {
    const NodeId* const ids = nodes_.data();
    Visit* const visits = visits_.data();
    const Use* const uses = uses_.data();
    Queue* const queues = queues_.data();
    for (NodeId& entry : batch) {
      const uint32_t at = std::exchange(entry, ids[entry]);
      for (uint32_t use = visits[at].first_use; use != none; use = uses[use].next) {
        const uint32_t user = uses[use].user;
        if (--visits[user].waiting == 0) make_ready(user, queues[visits[user].queue]);
      }
    }
  }

  [[gnu::always_inline]] void make_ready(uint32_t at, Queue& queue) {
    *queue.end = at;  // Its position in the list, until it is batched.
    if (queue.end++ == queue.ready) [[unlikely]]
      make_runnable(queue.rank);
  }

  [[gnu::noinline]] void make_runnable(uint32_t rank) { runnable_.push(rank); }

  const Tape& tape_;
  const NodeList& nodes_;
  uint32_t* const queue_of_;
  LocalBuffer<Visit> visits_;
  LocalBuffer<Use> uses_;
  LocalBuffer<uint32_t> starts_;  // The nodes that wait for none.
  size_t use_count_ = 0, start_count_ = 0;
  SmallVector<Queue, 32> queues_;
  std::priority_queue<uint32_t, SmallVector<uint32_t, 32>, std::greater<>> runnable_;
};

}  // namespace

Schedule Scheduler::plan(const NodeList& nodes) {
  const Timed timed("scheduling");
  queue_of_.resize(tape_.signatures.batch_class_count(), none);
  Planner planner(tape_, nodes, queue_of_);
  planner.survey();
  return batching_ ? planner.in_batches() : planner.one_by_one();
}

}  // namespace plait

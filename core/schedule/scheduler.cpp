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
  const BatchClass* batch_class;
  Signature::Gain gain;
  uint32_t count = 0;
  int64_t lateness = 0;  // The sum of its nodes' depths, less their heights.
  NodeId* ready = nullptr;
  NodeId* end = nullptr;

  using Priority = std::pair<Signature::Gain, double>;
  Priority priority() const { return {gain, double(lateness) / count}; }
};

struct Visit {
  uint32_t queue;    // Or none, for a leaf.
  uint32_t depth;    // The longest path that leads to it.
  uint32_t height;   // The longest that leads from it.
  uint32_t waiting;  // For this many of its operands.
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
  Planner(const Tape& tape, const NodeList& nodes)
      : tape_(tape),
        nodes_(nodes),
        count_(uint32_t(nodes.size())),
        visits_(count_),
        uses_(nodes.operand_count()) {}

  // The one pass over the tape itself. It finds each node's queue, depth and dependencies.
  void survey(std::vector<uint32_t>& queue_of) {
    Visit* const visits = visits_.data();
    Use* next_use = uses_.data();
    const Signature* last = nullptr;
    uint32_t queue = none;
    for (uint32_t at = 0, count = count_; at < count; ++at) {
      const Node& node = tape_[nodes_[at]];
      if (!node.signature) {
        visits[at] = {none, 0, 0, 0, none};
        continue;
      }
      const Use* first_use = next_use;
      uint32_t depth = 0;
      for (Operand operand : node.inputs()) {
        const uint32_t input = nodes_.position_of(operand.node);
        if (input >= at || visits[input].queue == none) continue;
        depth = std::max(depth, visits[input].depth + 1);
        *next_use++ = {at, {input}};
      }
      if (node.signature != last) queue = queue_for(*(last = node.signature), queue_of);
      visits[at] = {queue, depth, 0, uint32_t(next_use - first_use), none};
    }
    use_count_ = uint32_t(next_use - uses_.data());
  }

  Schedule one_by_one() const {
    Schedule schedule = empty_schedule();
    for (uint32_t at = 0; at < count_; ++at) {
      schedule.nodes[at] = nodes_[at];
      const uint32_t queue = visits_[at].queue;
      if (queue != none) schedule.batches.push_back({{&schedule.nodes[at], 1}, queue});
    }
    return schedule;
  }

  Schedule in_batches() {
    link_uses();
    for (const Visit& visit : std::span(visits_.data(), count_)) {
      if (visit.queue == none) continue;
      queues_[visit.queue].lateness += int64_t(visit.depth) - visit.height;
      ++queues_[visit.queue].count;
    }
    Schedule schedule = empty_schedule();
    NodeId* next = schedule.nodes.data();
    for (Queue& queue : queues_) {
      queue.ready = queue.end = next;
      next += queue.count;
    }
    Visit* const visits = visits_.data();
    const Use* const uses = uses_.data();
    for (uint32_t at = 0, count = count_; at < count; ++at) {
      if (visits[at].waiting == 0 && visits[at].queue != none) make_ready(at);
    }
    while (!runnable_.empty()) {
      const uint32_t number = runnable_.top().second;
      runnable_.pop();
      Queue& queue = queues_[number];
      const std::span batch(queue.ready, queue.end);
      schedule.batches.push_back({batch, number});
      queue.ready = queue.end;
      for (NodeId& entry : batch) {
        const uint32_t at = std::exchange(entry, nodes_[entry]);
        for (uint32_t use = visits[at].first_use; use != none; use = uses[use].next) {
          if (--visits[uses[use].user].waiting == 0) make_ready(uses[use].user);
        }
      }
    }
    return schedule;
  }

 private:
  uint32_t queue_for(const Signature& signature, std::vector<uint32_t>& queue_of) {
    uint32_t& queue = queue_of[signature.batch_class->id];
    if (queue >= queue_count_ || queues_[queue].batch_class != signature.batch_class) {
      queue = queue_count_++;
      // Where each batch costs a launch, all kinds gain alike from waiting.
      const bool waits = signature.device->policy().save_launches;
      queues_.push_back({signature.batch_class, waits ? Signature::Gain::much : signature.gain});
    }
    return queue;
  }

  Schedule empty_schedule() const {
    Schedule schedule{Buffer<NodeId>(count_), queue_count_};
    schedule.batches.reserve(std::min(count_, 256u));
    return schedule;
  }

  // Backwards, which gives the heights, and lists each node's users in the tape's order.
  void link_uses() {
    Visit* const visits = visits_.data();
    Use* const uses = uses_.data();
    for (uint32_t use = use_count_; use-- > 0;) {
      Visit& input = visits[uses[use].input];
      input.height = std::max(input.height, visits[uses[use].user].height + 1);
      uses[use].next = std::exchange(input.first_use, use);
    }
  }

  [[gnu::always_inline]] void make_ready(uint32_t at) {
    Queue& queue = queues_[visits_[at].queue];
    if (queue.ready == queue.end) make_runnable(visits_[at].queue);
    *queue.end++ = at;  // Its position in the list, until it is batched.
  }

  [[gnu::noinline]] void make_runnable(uint32_t queue) {
    runnable_.emplace(queues_[queue].priority(), queue);
  }

  using Entry = std::pair<Queue::Priority, uint32_t>;

  const Tape& tape_;
  const NodeList& nodes_;
  uint32_t count_;
  LocalBuffer<Visit> visits_;
  LocalBuffer<Use> uses_;
  uint32_t use_count_ = 0, queue_count_ = 0;
  SmallVector<Queue, 32> queues_;
  std::priority_queue<Entry, SmallVector<Entry, 32>, std::greater<>> runnable_;
};

}  // namespace

Schedule Scheduler::plan(const NodeList& nodes) {
  const Timed timed("scheduling");
  queue_of_.resize(tape_.signatures.batch_class_count(), none);
  Planner planner(tape_, nodes);
  planner.survey(queue_of_);
  return batching_ ? planner.in_batches() : planner.one_by_one();
}

}  // namespace plait

#include "schedule/recomputation.h"

namespace plait {

void Recomputation::mark(NodeId first, std::span<const NodeId> results) {
  // A result counts as held for good, so that no pass fuses it into the next block.
  for (NodeId id : results) ++tape_[id].handles;
  last_use_.resize(tape_.size(), unmarked);
  for (NodeId id = first; id < tape_.size(); ++id) {
    if (!tape_[id].signature || is_marked(id)) continue;
    last_use_[id] = step_;
    if (tape_[id].value) live_.emplace(step_, id);
  }
}

void Recomputation::start(const Schedule& schedule, bool in_reverse) {
  const size_t count = schedule.batches.size();
  step_ = next_pass_;
  next_pass_ += count + 1;
  for (size_t at = 0; at < count; ++at) {
    const auto note = [&](NodeId id) {
      if (is_marked(id)) last_use_[id] = step_ + at;
    };
    for (NodeId id : schedule.batches[in_reverse ? count - 1 - at : at]) {
      if (in_reverse && !tape_[id].needs_gradient) continue;
      note(id);
      for (Operand input : tape_[id].inputs()) note(input.node);
    }
  }
}

void Recomputation::note_computed(std::span<const NodeId> batch) {
  for (NodeId id : batch) {
    if (!is_marked(id)) continue;
    live_.emplace(last_use_[id], id);
    new_bytes_ += tape_[id].signature->bytes;
  }
}

// It keeps what might come out otherwise the next time: a custom operation, the rows of a table,
// and a choice, which rounding could tip. It keeps work on parameters alone, which all blocks
// share.
bool Recomputation::may_free(const Node& node) const {
  return node.value && node.handles == 0 && !node.is_shared() && node.signature->pure &&
         node.signature->result->dtype != DType::int64 &&
         tape_[node.operands[0].node].kind != Node::Kind::table;
}

void Recomputation::free_spent() {
  new_bytes_ = 0;
  while (!live_.empty() && live_.top().first < step_) {
    const NodeId id = live_.top().second;
    live_.pop();
    if (!is_marked(id)) continue;
    if (Node& node = tape_[id]; last_use_[id] >= step_) {
      live_.emplace(last_use_[id], id);
    } else if (may_free(node)) {
      arenas_.on(node.signature->device)
          .recycle(std::exchange(node.value, nullptr), node.signature->bytes);
    }
  }
}

bool Recomputation::lacks_values(std::span<const NodeId> batch) const {
  const auto lacks = [&](Operand input) { return is_freed(tape_[input.node]); };
  return std::ranges::any_of(batch, [&](NodeId id) {
    return is_freed(tape_[id]) || std::ranges::any_of(tape_[id].inputs(), lacks);
  });
}

void Recomputation::restore(std::span<const NodeId> batch) {
  if (!lacks_values(batch)) return;
  std::vector<NodeId> roots(batch.begin(), batch.end());
  for (NodeId id : batch) {
    for (Operand input : tape_[id].inputs()) roots.push_back(input.node);
  }
  missing_.select_ancestors(roots, is_freed);
  const Schedule schedule = scheduler_.plan(missing_);
  for (std::span<const NodeId> members : schedule.batches) compute_(members);
}

}  // namespace plait

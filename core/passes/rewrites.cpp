#include "passes/rewrites.h"

namespace plait {

NodeId Rewrites::undo(NodeId first, const std::function<void(Node&)>& discard_value) {
  for (; !rounds_.empty() && rounds_.back().range.end > first; rounds_.pop_back()) {
    const Round& round = rounds_.back();
    for (size_t at = log_.size(); at-- > round.log_size;) {
      Node& node = *log_[at].node;
      if (node.state != Node::State::removed) discard_value(node);
      log_[at].swap();
    }
    log_.truncate(round.log_size);
    operands_.rewind(round.mark);
    for (NodeId id = round.range.first; id < round.range.end; ++id) {
      if (tape[id].state != Node::State::removed) continue;
      tape[id].state = Node::State::pending;
      tape[id].gradient = nullptr;
    }
    first = std::min(first, round.range.first);
  }
  return first;
}

}  // namespace plait

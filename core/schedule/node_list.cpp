#include "schedule/node_list.h"

namespace plait {

void NodeList::restart() {
  first_mark_ += std::exchange(size_, 0);
  if (first_mark_ > UINT32_MAX / 2) marks_ = {}, first_mark_ = 1;
  operand_count_ = 0;
  ids_.extend(tape_.size()), marks_.extend(tape_.size());
}

// Depth first, with a stack of its own, since a graph may be a million nodes deep.
void NodeList::select_ancestors(std::span<const NodeId> roots, bool (*wanted)(const Node&)) {
  struct Frame {
    NodeId id;
    std::span<const Operand> unvisited;
  };
  restart();
  std::vector<Frame> stack;
  const auto visit = [&](NodeId id) {
    const Node& node = tape_[id];
    if (!wanted(node) || contains(id)) return;
    node.signature ? stack.push_back({id, node.inputs()}) : add(id);
  };
  for (NodeId root : roots) {
    for (visit(root); !stack.empty();) {
      Frame& frame = stack.back();
      if (frame.unvisited.empty()) {
        add(frame.id);
        stack.pop_back();
      } else {
        visit(std::exchange(frame.unvisited, frame.unvisited.subspan(1))[0].node);
      }
    }
  }
}

}  // namespace plait

#include "schedule/batch.h"

namespace plait {

Batch::Batch(Tape& tape, std::span<const NodeId> nodes, Links& links, GradientStore* gradients)
    : signature(*tape[nodes[0]].signature),
      tape_(tape),
      gradients_(gradients),
      size_(nodes.size()),
      stride_(1 + signature.operands.size()) {
  if (links.size() < size_ * stride_) links.resize(size_ * stride_);
  Link* link = links_ = links.data();
  for (size_t i = 0; i < size_; ++i) {
    if (i + 16 < size_) {
      __builtin_prefetch(&tape[nodes[i + 16]]);
      __builtin_prefetch(&tape.operand(tape[nodes[i + 8]], 0));
    }
    const NodeId id = nodes[i];
    const Node& node = tape[id];
    *link++ = {node.value, {id, 0}};
    for (size_t slot = 0; slot + 1 < stride_; ++slot) link++->operand = tape.operand(node, slot);
  }
  for (size_t slot = 0; slot + 1 < stride_; ++slot) {
    const size_t item = item_size(signature.operands[slot]->dtype);
    for (size_t i = 0; i < size_; ++i) {
      Link& input = links_[i * stride_ + 1 + slot];
      input.value = tape[input.operand.node].value + input.operand.offset * item;
    }
  }
}

}  // namespace plait

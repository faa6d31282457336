#pragma once

#include "schedule/gradient_store.h"

namespace plait {

// What a primitive sees of the nodes that it runs for. Member `i` is one node.
class Batch {
 public:
  Batch(Tape& tape, std::span<const NodeId> nodes, GradientStore* gradients = nullptr)
      : signature(*tape[nodes[0]].signature), tape_(tape), nodes_(nodes), gradients_(gradients) {}

  size_t size() const { return nodes_.size(); }

  template <class T = float>
  [[gnu::always_inline]] const T* input(size_t i, size_t slot) const {
    const Operand from = operand(i, slot);
    const size_t item = sizeof(T) > 1 ? sizeof(T) : item_size(signature.operands[slot]->dtype);
    return reinterpret_cast<const T*>(tape_[from.node].value + from.offset * item);
  }

  template <class T = float>
  [[gnu::always_inline]] T* output(size_t i) const {
    return reinterpret_cast<T*>(tape_[nodes_[i]].value);
  }

  // The constant or the weights that an operand is the whole of, if any.
  const Array* array(size_t i, size_t slot) const {
    const Node& node = input_node(i, slot);
    const bool stored = node.kind == Node::Kind::constant || node.kind == Node::Kind::weights;
    return stored && is_whole(i, slot) ? tape_.sources()[node.source].array.get() : nullptr;
  }

  bool is_whole(size_t i, size_t slot) const {
    return input_node(i, slot).size == signature.size(slot);
  }

  // Whether operand 0 is a parameter read by rows. It has no `input` and no `sink` then.
  bool has_table() const { return input_node(0, 0).kind == Node::Kind::table; }
  Snapshot::Rows table() const {
    return tape_.snapshot().rows(*tape_.sources()[input_node(0, 0).source].weights);
  }

  // The rest is for backward.

  [[gnu::always_inline]] const float* gradient(size_t i) const { return gradients_->of(nodes_[i]); }
  [[gnu::always_inline]] bool needs_gradient(size_t i, size_t slot) const {
    return input_node(i, slot).needs_gradient;
  }

  // A fresh sink must be written whole, before any later sink is.
  [[gnu::always_inline]] Sink sink(size_t i, size_t slot) const {
    return gradients_->sink(operand(i, slot), signature.size(slot));
  }

  // The sink as something to add to, or null.
  float* accumulator(size_t i, size_t slot) const {
    const Sink target = sink(i, slot);
    if (target.fresh) std::fill_n(target.data, signature.size(slot), 0.0f);
    return target.data;
  }

  Sink row_sink(int64_t row, size_t width) const {
    return gradients_->row_sink(input_node(0, 0), row, width);
  }

  const Signature& signature;
  // Whether the user is waiting to hear why forward fails. Otherwise only the fact is kept.
  bool reporting = false;

 private:
  [[gnu::always_inline]] Operand operand(size_t i, size_t slot) const {
    return tape_.operand(tape_[nodes_[i]], slot);
  }
  [[gnu::always_inline]] const Node& input_node(size_t i, size_t slot) const {
    return tape_[operand(i, slot).node];
  }

  Tape& tape_;
  std::span<const NodeId> nodes_;
  GradientStore* gradients_;
};

}  // namespace plait

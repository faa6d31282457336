#pragma once

#include "schedule/gradient_store.h"

namespace plait {

// What a primitive sees of the nodes that it runs for. Member `i` is one node.
//
// A batch's nodes lie all over the tape. Their addresses are looked up first, in one tight loop
// whose cache misses overlap, and not one by one between kernels.
class Batch {
 public:
  struct Link {
    std::byte* value;
    Operand operand;
  };
  // Room for the addresses, which successive batches share.
  using Links = std::vector<Link>;

  Batch(Tape& tape, std::span<const NodeId> nodes, Links& links,
        GradientStore* gradients = nullptr);

  size_t size() const { return size_; }

  template <class T = float>
  [[gnu::always_inline]] const T* input(size_t i, size_t slot) const {
    return reinterpret_cast<const T*>(link(i, slot).value);
  }

  template <class T = float>
  [[gnu::always_inline]] T* output(size_t i) const {
    return reinterpret_cast<T*>(own(i).value);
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

  [[gnu::always_inline]] const float* gradient(size_t i) const {
    return gradients_->of(own(i).operand.node);
  }
  bool needs_gradient(size_t i, size_t slot) const { return input_node(i, slot).needs_gradient; }

  // A fresh sink must be written whole, before any later sink is.
  [[gnu::always_inline]] Sink sink(size_t i, size_t slot) const {
    return gradients_->sink(link(i, slot).operand, signature.size(slot));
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
  [[gnu::always_inline]] const Link& own(size_t i) const { return links_[i * stride_]; }
  [[gnu::always_inline]] const Link& link(size_t i, size_t slot) const {
    return links_[i * stride_ + 1 + slot];
  }
  [[gnu::always_inline]] const Node& input_node(size_t i, size_t slot) const {
    return tape_[link(i, slot).operand.node];
  }

  Tape& tape_;
  GradientStore* gradients_;
  size_t size_, stride_;
  Link* links_;
};

}  // namespace plait

// What a primitive sees of the nodes that it lowers to commands. Every address is on the device.
#pragma once

#include "base/error.h"
#include "graph/gradient_store.h"

namespace plait {

// One node of a batch. Members have one BatchClass, but their signatures and shapes may differ.
class Member {
 public:
  Member(Tape& tape, const Node& node, GradientStore* gradients)
      : signature(*node.signature), tape_(tape), node_(node), gradients_(gradients) {}

  template <class T = float>
  [[gnu::always_inline]] T* input(size_t slot) const {
    const Node& node = input_node(slot);
    const std::byte* address = node.value;
    if (const uint32_t offset = operand(slot).offset) {
      address += offset * item_size(signature.operands[slot]->dtype);
    }
    if (node.kind == Node::Kind::literal) [[unlikely]] {
      Device& device = *signature.operands[slot]->device;
      address = device.is_host() ? reinterpret_cast<const std::byte*>(&node.literal)
                                 : device.stage(&node.literal, sizeof node.literal);
    }
    return reinterpret_cast<T*>(const_cast<std::byte*>(address));
  }

  template <class T = float>
  T* output() const {
    return reinterpret_cast<T*>(node_.value);
  }

  Operand operand(size_t slot) const { return node_.operands[slot]; }
  bool is_parameter(size_t slot) const { return input_node(slot).kind == Node::Kind::weights; }
  bool is_whole(size_t slot) const { return input_node(slot).size == signature.size(slot); }

  // The constant or the weights that an operand is the whole of, if any.
  const Array* array(size_t slot) const {
    const Node& node = input_node(slot);
    const bool stored = node.kind == Node::Kind::constant || node.kind == Node::Kind::weights;
    return stored && is_whole(slot) ? tape_.sources()[node.source].array.get() : nullptr;
  }

  // Operand 1, in the host's memory.
  std::span<const int64_t> read_indices() const {
    const std::byte* indices = tape_.read(tape_.origin({operand(1), signature.operands[1]}));
    return {reinterpret_cast<const int64_t*>(indices), signature.size(1)};
  }

  // Whether operand 0 is a parameter read by rows. It has no `input` and no `destination` then.
  bool has_table() const { return input_node(0).kind == Node::Kind::table; }
  WeightSnapshot::Rows table(size_t width) const {
    Weights& weights = *tape_.sources()[input_node(0).source].weights;
    WeightSnapshot::Rows rows = tape_.snapshot()->rows(weights, width);
    if (&rows.array->device == signature.device) return rows;
    fail(Fault::state, "a table was moved to another device while this graph was using it");
  }

  // The rest is for backward.

  const float* gradient() const { return node_.gradient; }
  // Whether anything has flowed into this one of the products that the node has merged.
  bool is_reached(size_t part) const { return gradients_->is_reached(node_, part); }
  bool needs_gradient(size_t slot) const { return input_node(slot).needs_gradient; }

  // Where an operand's gradient goes. One that is to be overwritten must be written whole, and
  // before any destination that is asked for later.
  [[gnu::always_inline]] Destination destination(size_t slot) const {
    return gradients_->destination(operand(slot), signature.size(slot));
  }

  // The same, for a parameter whose gradient `Batch::start` will write.
  Destination lent_destination(size_t slot) const {
    return gradients_->lend(operand(slot), signature.size(slot));
  }

  // The same, as something to add to, or null.
  float* accumulator(size_t slot) const {
    const Destination to = destination(slot);
    if (to.overwrite) signature.device->zero(to.data, signature.size(slot) * sizeof(float));
    return to.data;
  }

  Destination row_destination(int64_t row, size_t width) const {
    return gradients_->row_destination(input_node(0), row, width);
  }

  const Signature& signature;

 private:
  [[gnu::always_inline]] const Node& input_node(size_t slot) const {
    return tape_[operand(slot).node];
  }

  Tape& tape_;
  const Node& node_;
  GradientStore* gradients_;
};

class Batch {
 public:
  Batch(Tape& tape, std::span<Node* const> nodes, Arena& arena, GradientStore* gradients = nullptr)
      : tape_(tape), nodes_(nodes), arena_(arena), gradients_(gradients) {}
  ~Batch() {
    for (const auto& [buffer, bytes] : temporaries_) arena_.recycle(buffer, bytes);
  }
  Batch(const Batch&) = delete;

  size_t size() const { return nodes_.size(); }
  Member operator[](size_t index) const { return {tape_, *nodes_[index], gradients_}; }

  struct Iterator {
    [[gnu::always_inline]] Member operator*() const {
      // The members lie all over the tape, so each one's list of operands is fetched well ahead of
      // its turn, and then the nodes that the list names.
      if (index + 8 < batch.size()) {
        __builtin_prefetch(batch.nodes_[index + 8]->operands);
        const std::span<const Operand> inputs = batch.nodes_[index + 4]->inputs();
        __builtin_prefetch(&batch.tape_[inputs.front().node].gradient);
        __builtin_prefetch(&batch.tape_[inputs.back().node].gradient);
      }
      return batch[index];
    }
    void operator++() { ++index; }
    bool operator==(const Iterator& other) const { return index == other.index; }

    const Batch& batch;
    size_t index;
  };
  Iterator begin() const { return {*this, 0}; }
  Iterator end() const { return {*this, size()}; }

  Device& device() const { return *nodes_[0]->signature->device; }
  Precision precision() const { return tape_.precision; }

  // Submits a command that writes only to lent destinations, without waiting for it.
  void start(Product& command) { gradients_->start(command, device()); }

  // Room for floats, which lasts as long as the batch.
  float* temporary(size_t count) {
    std::byte* buffer = arena_.allocate(count * sizeof(float));
    temporaries_.emplace_back(buffer, count * sizeof(float));
    return reinterpret_cast<float*>(buffer);
  }

  // Whether the user is waiting to hear why forward fails. Otherwise only the fact is kept.
  bool reporting = false;

 private:
  Tape& tape_;
  std::span<Node* const> nodes_;
  Arena& arena_;
  GradientStore* gradients_;
  std::vector<std::pair<std::byte*, size_t>> temporaries_;
};

}  // namespace plait

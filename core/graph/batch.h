// What a primitive sees of the nodes that it lowers to commands. Every address is on the device.
#pragma once

#include "base/error.h"
#include "graph/gradient_store.h"

namespace plait {

// One node of a batch. Members have one BatchClass, but their signatures and shapes may differ.
class Member {
 public:
  Member(Tape& tape, Paged<Node>::Index nodes, const Node& node, GradientStore* gradients)
      : signature(*node.signature),
        tape_(tape),
        nodes_(nodes),
        node_(node),
        gradients_(gradients) {}

  template <class T = float>
  [[gnu::always_inline]] T* input(size_t slot) const {
    return input<T>(slot, item_size(signature.operands[slot]->dtype));
  }
  // The same, for a caller that knows the operand's dtype.
  template <class T = float>
  [[gnu::always_inline]] T* input(size_t slot, size_t item_size) const {
    const Node& node = input_node(slot);
    const std::byte* address = node.kind != Node::Kind::literal
                                   ? node.value + operand(slot).offset * item_size
                                   : literal_on(*signature.operands[slot]->device, node);
    return reinterpret_cast<T*>(const_cast<std::byte*>(address));
  }
  [[gnu::always_inline]] float* floats(size_t slot) const { return input(slot, sizeof(float)); }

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
  // No gradient is not the same as a gradient of zero: the weights of a merged product that the
  // loss does not use get none. The gradient of such a part is garbage.
  bool is_reached(size_t part) const { return node_.is_reached(part); }
  bool needs_gradient(size_t slot) const { return input_node(slot).needs_gradient; }

  // Where an operand's gradient goes. One that is to be overwritten must be written whole, and
  // before any destination that is asked for later.
  [[gnu::always_inline]] Destination destination(size_t slot) const {
    return destination(slot, signature.size(slot));
  }
  // The same, for a caller that knows the operand's size.
  [[gnu::always_inline]] Destination destination(size_t slot, size_t size) const {
    return gradients_->destination(input_node(slot), operand(slot).offset, size);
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
  [[gnu::always_inline]] Node& input_node(size_t slot) const { return nodes_[operand(slot).node]; }
  [[gnu::always_inline]] static const std::byte* literal_on(Device& device, const Node& node) {
    return device.is_host() ? reinterpret_cast<const std::byte*>(&node.literal)
                            : device.stage(&node.literal, sizeof node.literal);
  }

  Tape& tape_;
  Paged<Node>::Index nodes_;
  const Node& node_;
  GradientStore* gradients_;
};

// Calls visit(run) for each run of neighbours that have one signature.
[[gnu::always_inline]] inline void for_each_run(std::span<Node* const> nodes, auto visit) {
  for (auto first = nodes.begin(), end = first; first != nodes.end(); first = end) {
    const Signature* signature = (*first)->signature;
    while (++end != nodes.end() && (*end)->signature == signature) continue;
    visit(std::span(first, end));
  }
}

// Some or all of a batch.
class Members {
 public:
  struct Iterator {
    [[gnu::always_inline]] Member operator*() const { return {tape, index, **node, gradients}; }
    void operator++() { ++node; }
    bool operator==(const Iterator& other) const { return node == other.node; }

    Tape& tape;
    Paged<Node>::Index index;
    Node* const* node;
    GradientStore* gradients;
  };

  Members(Tape& tape, std::span<Node* const> nodes, GradientStore* gradients)
      : nodes(nodes), tape_(tape), gradients_(gradients) {}
  // Others of the same batch.
  Members with(std::span<Node* const> others) const { return {tape_, others, gradients_}; }

  size_t size() const { return nodes.size(); }
  Member operator[](size_t index) const { return *at(index); }
  Iterator begin() const { return at(0); }
  Iterator end() const { return at(size()); }

  // Calls visit(members, their signature) for each run that has one. Most batches are a single run,
  // so a primitive works out once what follows from the signature.
  [[gnu::always_inline]] void for_each_run(auto visit) const {
    plait::for_each_run(nodes, [&](std::span<Node* const> run) __attribute__((always_inline)) {
      visit(with(run), *run[0]->signature);
    });
  }

  const std::span<Node* const> nodes;

 protected:
  Iterator at(size_t index) const {
    return {tape_, tape_.nodes().index(), nodes.data() + index, gradients_};
  }

  Tape& tape_;
  GradientStore* gradients_;
};

class Batch : public Members {
 public:
  Batch(Tape& tape, std::span<Node* const> nodes, Arena& arena, GradientStore* gradients = nullptr)
      : Members(tape, nodes, gradients), arena_(arena) {}
  [[gnu::always_inline]] ~Batch() {
    if (temporaries_.data()) recycle_temporaries();
  }
  Batch(const Batch&) = delete;

  Device& device() const { return *nodes[0]->signature->device; }
  Precision precision() const { return tape_.precision; }

  // Submits a command that writes only to lent destinations, without waiting for it.
  void start(Product& command) { gradients_->start(command, device()); }

  // Waits for those commands.
  void finish() { gradients_->take_back(); }

  // Room for floats, which lasts as long as the batch, or until they are all recycled.
  float* temporary(size_t count) {
    std::byte* buffer = arena_.allocate(count * sizeof(float));
    temporaries_.emplace_back(buffer, count * sizeof(float));
    return reinterpret_cast<float*>(buffer);
  }
  [[gnu::noinline]] void recycle_temporaries() {
    for (const auto& [buffer, bytes] : temporaries_) arena_.recycle(buffer, bytes);
    temporaries_.clear();
  }

  // Whether the user is waiting to hear why forward fails. Otherwise only the fact is kept.
  bool reporting = false;

 private:
  Arena& arena_;
  std::vector<std::pair<std::byte*, size_t>> temporaries_;
};

}  // namespace plait

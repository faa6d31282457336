#pragma once

#include "base/small_vector.h"
#include "graph/arenas.h"
#include "graph/tape.h"

namespace plait {

// One parameter's gradient: whole, or only the rows listed.
struct Gradient {
  uint32_t source;              // On the tape.
  std::shared_ptr<Array> rows;  // On the host.
  std::shared_ptr<Array> values;
  double sum_squares;
};

// The gradients of one backward pass. A node's is made when something first flows into it, and
// recycled once it has flowed on.
class GradientStore {
 public:
  GradientStore(const Tape& tape, Arenas& arenas) : arenas(arenas), tape_(tape) {
    computed_.reserve(std::min<size_t>(tape.size(), 4096));
  }
  ~GradientStore();
  GradientStore(const GradientStore&) = delete;

  // Where the gradient of `count` elements at `operand` goes; nowhere, if none is needed.
  [[gnu::always_inline]] Destination destination(Operand operand, size_t count) {
    Node& node = tape_[operand.node];
    if (count != node.size) note_part(node, operand.offset);
    if (node.gradient) return {node.gradient + operand.offset, false};
    return node.needs_gradient ? first_destination(node, operand.offset, count) : Destination{};
  }

  // Whether anything has flowed into that part of a product that has a gradient. No gradient is not
  // the same as a gradient of zero: the weights of a part that the loss does not use get none.
  bool is_reached(const Node& node, size_t part) const {
    return node.signature->parts == 1 || node.size == 0 || (node.reached_parts >> part & 1);
  }

  // As `destination`, for a parameter whose gradient a worker thread will write. Until that is
  // taken back, asking for its `destination` waits for the worker.
  Destination lend(Operand operand, size_t count);
  // Starts sums of outer products, whose destinations are lent. A large matrix's first gradient is
  // left as its factors instead, if they are few.
  void start(Product& product, Device& device);
  size_t lent_count() const { return lent_.size(); }
  // Waits for the workers, after which no gradient is lent.
  void take_back() noexcept;

  Destination row_destination(const Node& table, int64_t row, size_t width);

  [[gnu::always_inline]] void recycle(Node& node) {
    arenas.on(node.signature->device)
        .recycle(std::exchange(node.gradient, nullptr), node.size * sizeof(float));
    ++recycled_;
  }

  // The parameters' gradients, one each.
  std::vector<Gradient> collect();
  std::vector<NodeId> reached_constants() const;

  Arenas& arenas;
  Ticket ticket = 0;          // Of the latest work on lent gradients.
  bool keeps_factors = true;  // If so, a parameter's node may have a gradient and not show it.

 private:
  // The gradient of one row of a table.
  struct Row {
    uint32_t source, width;
    int64_t number;
    float* gradient;
  };

  struct Lent {
    Node* node;
    float* gradient;
    size_t uses = 1;
  };

  static void note_part(Node& node, uint32_t offset) {
    if (!node.signature || node.signature->parts == 1 || !node.signature->is_product) return;
    if (!node.gradient) node.reached_parts = 0;
    node.reached_parts |= uint32_t(1 << offset / uint32_t(node.signature->result->size));
  }
  [[gnu::always_inline]] float* allocate(Device& device, size_t count) {
    return reinterpret_cast<float*>(arenas.on(&device).allocate(count * sizeof(float)));
  }
  Device& device_of(uint32_t source) const { return *tape_.sources()[source].leaf.type->device; }
  [[gnu::noinline]] Destination first_destination(Node& node, size_t offset, size_t count);
  [[gnu::noinline]] Destination first_of_leaf(Node& node, size_t offset, size_t count);
  [[gnu::noinline]] Destination first_part(Node& node, size_t offset) const;
  Lent* find_lent(const Node& node);
  Array* dense_gradient(const Node& parameter) const;
  Gradient gather(std::span<const Row> rows, Copy& copy) const;

  const Tape& tape_;
  SmallVector<Node*> leaves_;        // Those that have a gradient.
  SmallVector<Node*, 64> computed_;  // Those that have had one.
  size_t recycled_ = 0;
  SmallVector<Gradient> dense_;
  // While a gradient is lent it is kept here, so that `destination` need not check for that.
  SmallVector<Lent> lent_;
  SmallVector<Node*> factored_;  // These too have no `gradient`, until more flows into them.
  SmallVector<Row, 64> rows_;
  HashIndex row_index_;
};

}  // namespace plait

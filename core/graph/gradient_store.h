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
  GradientStore(const Tape& tape, Arenas& arenas) : arenas(arenas), tape_(tape) {}
  // The caller must have recycled the gradients of computed nodes.
  ~GradientStore();
  GradientStore(const GradientStore&) = delete;

  // Where the gradient of `count` elements of a node goes; nowhere, if none is needed.
  [[gnu::always_inline]] Destination destination(Node& node, uint32_t offset, size_t count) {
    if (count != node.size) return destination_of_part(node, offset, count);
    if (node.gradient) return {node.gradient, false};
    return node.needs_gradient ? first_destination(node) : Destination{};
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

  // The nodes have gradients, and one signature.
  [[gnu::always_inline]] void recycle(std::span<Node* const> nodes) {
    const Signature& signature = *nodes[0]->signature;
    arenas.on(signature.device)
        .recycle_each(signature.elements * sizeof(float), nodes,
                      [](Node* node) { return std::exchange(node->gradient, nullptr); });
    computed_count_ -= nodes.size();
  }
  // How many computed nodes have a gradient.
  size_t computed_count() const { return computed_count_; }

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

  [[gnu::always_inline]] float* allocate(Device& device, size_t count) {
    return reinterpret_cast<float*>(arenas.on(&device).allocate(count * sizeof(float)));
  }
  Device& device_of(uint32_t source) const { return *tape_.sources()[source].leaf.type->device; }
  [[gnu::noinline]] Destination first_destination(Node& node);
  [[gnu::noinline]] Destination any_first_destination(Node& node);
  [[gnu::noinline]] Destination destination_of_part(Node& node, uint32_t offset, size_t count);
  [[gnu::noinline]] Destination after_zeroing(const Node& node, float* part, size_t count,
                                              float* wanted) const;
  Lent* find_lent(const Node& node);
  Array* dense_gradient(const Node& parameter) const;
  Gradient gather(std::span<const Row> rows, Copy& copy) const;

  const Tape& tape_;
  SmallVector<Node*> leaves_;  // Those that have a gradient.
  size_t computed_count_ = 0;
  SmallVector<Gradient> dense_;
  // While a gradient is lent it is kept here, so that `destination` need not check for that.
  SmallVector<Lent> lent_;
  SmallVector<Node*> factored_;  // These too have no `gradient`, until more flows into them.
  SmallVector<Row, 64> rows_;
  HashIndex row_index_;
};

}  // namespace plait

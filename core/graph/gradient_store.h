#pragma once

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
  GradientStore(const Tape& tape, std::shared_ptr<Pool> pool)
      : arenas(tape.device, std::move(pool)), tape_(tape) {
    computed_.reserve(std::min<size_t>(tape.size(), 4096));
  }
  ~GradientStore();
  GradientStore(const GradientStore&) = delete;

  // Where the gradient of `count` elements at `operand` goes; nowhere, if none is needed.
  [[gnu::always_inline]] Destination destination(Operand operand, size_t count) {
    Node& node = tape_[operand.node];
    if (node.gradient) return {node.gradient + operand.offset, false};
    return node.needs_gradient ? first_destination(node, operand.offset, count) : Destination{};
  }

  Destination row_destination(const Node& table, int64_t row, size_t width);

  void recycle(Node& node) {
    arenas.on(node.signature->device)
        .recycle(std::exchange(node.gradient, nullptr), node.size * sizeof(float));
    ++recycled_;
  }

  // The parameters' gradients, one each.
  std::vector<Gradient> collect();

  Arenas arenas;

 private:
  struct TableRows {
    size_t width = 0;
    std::vector<std::pair<int64_t, float*>> gradients;
    HashIndex index;
  };

  float* allocate(Device& device, size_t count) {
    return reinterpret_cast<float*>(arenas.on(&device).allocate(count * sizeof(float)));
  }
  [[gnu::noinline]] Destination first_destination(Node& node, size_t offset, size_t count);
  Gradient gather_rows(uint32_t source, TableRows& rows, Copy& copy);

  const Tape& tape_;
  std::vector<Node*> leaves_;    // Those that have a gradient.
  std::vector<Node*> computed_;  // Those that have had one.
  size_t recycled_ = 0;
  std::vector<Gradient> dense_;
  std::unordered_map<uint32_t, TableRows> tables_;  // By source.
};

}  // namespace plait

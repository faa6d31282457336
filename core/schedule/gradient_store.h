#pragma once

#include "graph/tape.h"
#include "memory/arena.h"

namespace plait {

// One parameter's gradient: whole, or only the rows listed.
struct Gradient {
  uint32_t source;  // On the tape.
  std::shared_ptr<Array> rows;
  std::shared_ptr<Array> values;
  double sum_squares;
};

// The gradients of one backward pass. A node's is made when something first flows into it, and
// recycled once it has flowed on.
class GradientStore {
 public:
  GradientStore(const Tape& tape, std::shared_ptr<Pool> pool);

  float* of(NodeId node) const { return of_node_[node]; }

  // Where the gradient of `count` elements at `operand` goes; nowhere, if none is needed.
  [[gnu::always_inline]] Sink sink(Operand operand, size_t count) {
    float* gradient = of_node_[operand.node];
    return gradient ? Sink{gradient + operand.offset, false} : first_sink(operand, count);
  }

  Sink row_sink(const Node& table, int64_t row, size_t width);

  void recycle(NodeId node, const Signature& signature) {
    arena_.recycle(of_node_[node], signature.parts * signature.result->size * sizeof(float));
  }

  // The parameters' gradients, one each.
  std::vector<Gradient> collect();

 private:
  struct Rows {
    size_t width = 0;
    std::vector<std::pair<int64_t, float*>> gradients;
    HashIndex index;
  };

  float* allocate(size_t count) {
    return reinterpret_cast<float*>(arena_.allocate(count * sizeof(float)));
  }
  Sink first_sink(Operand operand, size_t count);
  float* allocate_dense(const Node& leaf);

  const Tape& tape_;
  Arena arena_;
  Buffer<float*> of_node_;
  std::vector<Gradient> dense_;
  std::unordered_map<uint32_t, Rows> tables_;  // By source.
};

}  // namespace plait

#pragma once

#include "graph/tape.h"

namespace plait {

// Batches, in an order in which they can run.
struct Schedule {
  Buffer<NodeId> nodes;
  std::vector<std::span<NodeId>> batches;
};

// Groups nodes into batches, in time linear in their number.
//
// Nodes that are ready wait by signature. The signature whose nodes lie earliest on average runs
// first, so that the others gather (Neubig, Goldberg and Dyer, 2017). Early means near the inputs
// and far from the outputs: by depth alone, an output layer on a tree's leaves would not wait.
// Signatures that gain nothing from batching go before all others, to ready more costly nodes.
class Scheduler {
 public:
  enum class Nodes { pending, all };

  explicit Scheduler(bool batching) : batching_(batching) {}

  // Orders those computed nodes, from `first` on, that `which` selects.
  Schedule plan(const Tape& tape, NodeId first, Nodes which);

 private:
  bool batching_;
  // By signature. It is kept between calls so that a read costs nothing for unrelated signatures.
  std::vector<uint32_t> queue_of_;
};

}  // namespace plait

#pragma once

#include "schedule/node_list.h"

namespace plait {

// Batches, in an order in which they can run.
struct Schedule {
  struct Entry : std::span<NodeId> {
    uint32_t queue;  // Numbers the batch's class, from 0 up to `queue_count`.
  };

  Buffer<NodeId> nodes;
  size_t queue_count;
  List<Entry> batches;
};

// Groups nodes into batches, in time linear in their number.
//
// Nodes that are ready wait by batch class. The class whose nodes lie earliest on average runs
// first, so that the others gather (Neubig, Goldberg and Dyer, 2017). Early means near the inputs
// and far from the outputs: by depth alone, an output layer on a tree's leaves would not wait.
// Classes that gain least from batching go before all others, to ready more of the costly nodes.
class Scheduler {
 public:
  Scheduler(const Tape& tape, bool batching) : tape_(tape), batching_(batching) {}

  // Orders the computed nodes of the list.
  Schedule plan(const NodeList& nodes);

 private:
  const Tape& tape_;
  bool batching_;
  // By batch class. It is kept between calls so that a read costs nothing for unrelated classes.
  std::vector<uint32_t> queue_of_;
};

}  // namespace plait

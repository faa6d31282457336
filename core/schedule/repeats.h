#pragma once

#include "graph/tape.h"

namespace plait {

// Finds the members of a batch that apply the same weights to the same row of a table. Words
// recur, so such a product is done once: forward copies its result, and backward adds up its
// gradients first. The tape keeps every node, so that each still has a gradient of its own.
class Repeats {
 public:
  struct Repeat {
    NodeId node, original;
  };

  // Gives the members that must run, and lists the others in `found`.
  std::span<const NodeId> sift(const Tape& tape, std::span<const NodeId> members);

  std::vector<Repeat> found;

 private:
  struct Input {
    const Signature* lookup = nullptr;
    int64_t row = 0;
    uint32_t offset = 0;
    NodeId member = no_node;
    const std::byte* value = nullptr;
  };

  static Input input_of(const Tape& tape, NodeId member, size_t slot);

  std::vector<NodeId> distinct_;
  std::vector<Input> seen_;  // An open hash table.
};

}  // namespace plait

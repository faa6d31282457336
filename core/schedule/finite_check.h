#pragma once

#include "graph/tape.h"

namespace plait {

// Looks for the first NaN or infinity in a graph that runs as it was recorded, and throws an
// error that says where the operation came from.
class FiniteCheck {
 public:
  explicit FiniteCheck(const Tape& tape) : tape_(tape) {}

  // Checks the nodes that are new since the last call. `origin` is the line that recorded them.
  void check_values(std::string origin);
  // Checks the gradients of a node's operands, once backward has passed the node.
  void check_gradients(NodeId id) const;

 private:
  void check_value(NodeId id) const;
  // An operand's elements on the host, until the next read. Empty unless they are floats.
  std::span<const float> read_operand(const Node& node, size_t slot) const;
  std::span<const float> read(const Node& owner, const void* floats, size_t count) const;
  std::string describe(NodeId id) const;

  const Tape& tape_;
  std::vector<std::string> origins_;  // By node.
};

}  // namespace plait

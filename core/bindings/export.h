// A graph as it was recorded, in plain Python values, for the pictures, the NumPy oracle and
// `create_graph`.
#pragma once

#include <map>

#include "bindings/handle.h"

namespace plait {

// Gives (leaves, batches), with each leaf's value.
nb::tuple export_graph(Graph& graph);
// The same, with each leaf's shape in place of a value that the graph may no longer have.
nb::tuple export_outline(Graph& graph);
// For each primitive, how many nodes and how many batches it has.
std::map<std::string, std::pair<size_t, size_t>> tally(Graph& graph);

// An elementwise function's derivative, as a tree for each operand, or None. A tree is a float, or
// a tuple of an operation's name and its operands, or an int that counts through the function's
// operands, its result, and the result's gradient. None if no function has this name.
nb::object export_derivative(const std::string& name);

// Shows Python the nodes of a tape one at a time, as they were recorded, with tensors for their
// values. Python walks back through them to the targets, or to the parameters if there are none.
class TapeReader {
 public:
  TapeReader(PyTypeObject* tensor_class, nb::object owner, std::vector<Views::Tensor> targets);

  // The targets, as tensors of the graph.
  nb::list targets() const;
  // Whether a gradient that flows into the tensor could reach the end of the walk.
  bool leads_on(nb::handle tensor);
  // Whether a use of `tensor` is a use of `target`, given that their elements overlap.
  bool is_made_from(nb::handle tensor, nb::handle target) const;
  // The fields of Python's `Step`, or for a leaf its parameter or None.
  nb::object node(NodeId id);

 private:
  bool leads_from(NodeId root);
  nb::object tensor(Ref ref, Views::Id view) const;

  nb::object class_, owner_;
  Graph& graph_;
  std::vector<Views::Tensor> targets_;
  NodeId first_ = 0;  // No earlier node leads on.
  std::unordered_map<NodeId, bool> leads_;
};

}  // namespace plait

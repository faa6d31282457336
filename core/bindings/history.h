// How a constant was computed from parameters, outside any graph. A graph with gradients records
// those operations again, so that the gradient reaches the parameters.
#pragma once

#include "bindings/graph.h"

namespace plait {

// One operation, and its operands. It holds no value that was computed on the way. It holds
// Python's objects, so it may be destroyed only while the thread has Python.
class History {
 public:
  // Null if the result is just a constant. Each operand is a number or a tensor outside any graph,
  // and `steps` is that of the snapshot which the operation read.
  static std::shared_ptr<History> of(const std::shared_ptr<const Primitive>& primitive,
                                     std::span<const int64_t> attributes,
                                     std::span<PyObject* const> operands, size_t part,
                                     uint64_t steps);
  // For a constant whose gradient cannot go on to the parameters. `how` says what computed it.
  static std::shared_ptr<History> lost(std::string how);
  ~History();

  // The constant, whose elements are `value`, as an operand on the graph's tape. It needs a Use.
  Ref operand_in(Graph& graph, const std::shared_ptr<Array>& value) const;

  // A module holds the constant. If it is a slice, a reshape or a transpose of a parameter, it
  // follows that parameter from now on. If it is anything else that is made of parameters alone, it
  // cannot be used once they have changed.
  void tie() { is_tied_ = is_of_parameters_alone_; }
  bool is_tied() const { return is_tied_; }
  bool follows_parameter() const { return is_tied_ && is_view_; }
  // Whether a gradient could flow through it.
  bool trains() const { return follows_parameter() ? viewed().requires_grad.load() : trains_; }
  // Appends the trainable parameters that it was computed from.
  void list_parameters(nb::list& found) const;
  // For a view: its parameter, and a list of each step's primitive, with its attributes or index.
  nb::tuple describe_view() const;
  // For a view: its elements as they are now.
  std::shared_ptr<Array> current_value() const;

 private:
  struct Input {
    std::shared_ptr<History> history;  // If this is null, there is an object.
    nb::object object;
    bool trains = false;  // For a parameter.
  };

  History() = default;
  void limit_size();
  const Weights& viewed() const;
  bool holds_in(Graph& graph, std::unordered_set<const History*>& checked) const;
  Ref with_value(Graph& graph, const std::shared_ptr<Array>& value) const;
  Ref replay(Graph& graph, bool follows) const;

  std::shared_ptr<const Primitive> primitive_;   // Null if the history is lost.
  std::shared_ptr<const std::string> how_lost_;  // Null unless it is, and not for its size.
  std::vector<int64_t> attributes_;
  std::vector<Input> inputs_;
  size_t part_ = 0;
  uint64_t number_ = 0, steps_ = 0;
  size_t depth_ = 1, bytes_ = 0;
  bool trains_ = false;
  bool is_view_ = true, is_of_parameters_alone_ = true;
  std::atomic<bool> is_tied_{false};
};

}  // namespace plait

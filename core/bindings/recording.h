// From a Python call to a node: reads the operands, finds their graph, and records.
#pragma once

#include "bindings/handle.h"

namespace plait {

// One of the Python faces of the engine: plait's Tensor, or DyNet's Expression.
struct Frontend {
  // The entered graph, or else the frontend's own. Null if there is neither.
  nb::object existing_graph() const;
  // The same, but it starts the frontend's own graph if need be.
  nb::object current_graph() const;
  // Whether it is plait's own, whose tensors have NumPy's rules and `wrt`.
  bool is_native() const { return !own_graph; }

  nb::object tensor_class;
  // coerce(operation's name, object) gives a tensor or a number for anything else, or raises.
  nb::object coerce;
  // With no graph current, an operation runs at once, unless the frontend has a graph of its own:
  // the one in this context variable, or else a new one from start_graph().
  nb::object own_graph;
  nb::object start_graph;
};

struct Operation {
  nb::object record(std::span<PyObject* const> arguments,
                    std::span<const int64_t> attributes) const;
  // Null unless the arguments are operands as they are. Its errors do not name the operation.
  PyObject* try_record(std::span<PyObject* const> arguments) const;

  std::string name;
  std::shared_ptr<const Primitive> primitive;
  std::shared_ptr<const Frontend> frontend;
  std::vector<int64_t> attributes;
  bool numbers = true;       // Whether a Python number is an operand, after the first argument.
  bool swapped = false;      // The first two arguments change places.
  Site site = Site::make();  // For calls with its own attributes.
};

// Frees the graph that is kept for operations outside any graph, so that the pool can be trimmed.
void drop_scratch_graph();

// A literal, from a Python bool, int or float.
Ref record_number(Tape& tape, PyObject* number);

// The context variable that holds (graph, number of the thread that entered it, ...) or None.
nb::handle current_graph_variable();

}  // namespace plait

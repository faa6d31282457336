#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "base/error.h"
#include "bindings/arrays.h"
#include "bindings/bind.h"
#include "bindings/custom.h"
#include "bindings/handle.h"
#include "bindings/recording.h"

namespace plait {
namespace {

using namespace nb::literals;

nb::tuple describe(const Type& type) {
  return nb::make_tuple(shape_tuple(type.shape), int(type.dtype));
}

// node -> (its value, its parameter or None)
nb::dict export_leaves(Graph& graph) {
  Tape& tape = graph.tape();
  nb::dict leaves;
  for (uint32_t index = 0; index < tape.sources().size(); ++index) {
    const Tape::Source& source = tape.sources()[index];
    std::shared_ptr<Array> array =
        source.weights ? tape.snapshot().whole(*source.weights) : source.array;
    const nb::handle parameter = source.weights ? graph.parameter_at(index) : nb::none();
    leaves[nb::int_(source.leaf.node)] = nb::make_tuple(to_numpy(array, false), parameter);
  }
  for (NodeId id = 0; id < tape.size(); ++id) {
    const Node& node = tape[id];
    for (size_t slot = 0; node.signature && slot < node.signature->operands.size(); ++slot) {
      const NodeId input = tape.operand(node, slot).node;
      if (tape[input].kind != Node::Kind::literal) continue;
      const auto array =
          Array::copy_of({{}, node.signature->operands[slot]->dtype}, tape[input].value);
      leaves[nb::int_(input)] = nb::make_tuple(to_numpy(array, false), nb::none());
    }
  }
  return leaves;
}

// The fields of `Batch` in array_executor.py.
nb::tuple export_batch(const Tape& tape, std::span<const NodeId> members) {
  const Signature& signature = *tape[members[0]].signature;
  nb::list attributes, types, nodes, operands;
  for (int64_t value : signature.attributes) {
    const bool real = signature.primitive->has_float_attributes();
    attributes.append(real ? nb::cast(attribute_float(value)) : nb::cast(value));
  }
  for (NodeId id : members) nodes.append(id);
  for (size_t slot = 0; slot < signature.operands.size(); ++slot) {
    nb::list places;
    for (NodeId id : members) {
      const Operand operand = tape.operand(tape[id], slot);
      places.append(nb::make_tuple(operand.node, operand.offset));
    }
    types.append(describe(*signature.operands[slot]));
    operands.append(places);
  }
  const auto* custom = dynamic_cast<const Custom*>(signature.primitive.get());
  return nb::make_tuple(signature.primitive->name, custom ? custom->rule : nb::none(), attributes,
                        nodes, operands, types, describe(*signature.result), signature.parts);
}

nb::list export_batches(Graph& graph) {
  nb::list batches;
  for (auto members : graph.whole_schedule().batches)
    batches.append(export_batch(graph.tape(), members));
  return batches;
}

nb::tuple export_graph(Graph& graph) {
  Graph::Use use(graph);
  const nb::list batches = export_batches(graph);
  return nb::make_tuple(export_leaves(graph), batches);
}

// As `export_graph`, with each leaf's shape in place of a value that the graph may no longer have.
nb::tuple export_outline(Graph& graph) {
  Graph::Use use(graph);
  nb::dict leaves;
  for (uint32_t index = 0; index < graph.tape().sources().size(); ++index) {
    const Tape::Source& source = graph.tape().sources()[index];
    const nb::handle parameter = source.weights ? graph.parameter_at(index) : nb::none();
    leaves[nb::int_(source.leaf.node)] =
        nb::make_tuple(shape_tuple(source.leaf.type->shape), parameter);
  }
  return nb::make_tuple(leaves, export_batches(graph));
}

// primitive -> (its nodes, its batches)
std::map<std::string, std::pair<size_t, size_t>> tally(Graph& graph) {
  Graph::Use use(graph);
  std::map<std::string, std::pair<size_t, size_t>> counts;
  for (auto members : graph.whole_schedule().batches) {
    auto& [nodes, batches] = counts[graph.tape()[members[0]].signature->primitive->name];
    nodes += members.size();
    ++batches;
  }
  return counts;
}

const Handle::InGraph& recorded(nb::handle tensor, const char* role) {
  if (const Handle::InGraph* place = Handle::of(tensor).in_graph()) return *place;
  fail(Fault::state, "expected ", role,
       " that was computed in a graph, got a constant or a parameter; compute it inside `with "
       "plait.Graph():`");
}

nb::object gradient_of(nb::handle loss, nb::handle target) try {
  const Handle::InGraph &from = recorded(loss, "a loss"), &to = recorded(target, "a tensor");
  if (from.graph != to.graph) fail(Fault::state, "expected a tensor of the loss's graph");
  return to_numpy(from.graph->gradient_at(from, to), true);
} catch (const Error& error) {
  throw error.in("gradient");
}

void set_input(nb::handle input, nb::handle array) try {
  const Handle::InGraph& place = recorded(input, "an input");
  place.graph->set_input(place, from_numpy(array));
} catch (const Error& error) {
  throw error.in("set");
}

nb::list backward(nb::handle loss, nb::handle tensor_class) try {
  PyTypeObject* type = Handle::checked_class(tensor_class);
  const Handle::InGraph& place = recorded(loss, "a loss");
  nb::list found;
  for (const auto& [parameter, gradient] : place.graph->backward(place)) {
    found.append(nb::make_tuple(parameter,
                                gradient.rows ? Handle::make(type, gradient.rows) : nb::none(),
                                Handle::make(type, gradient.values), gradient.sum_squares));
  }
  return found;
} catch (const Error& error) {
  throw error.in("grad");
}

nb::object tensor_at(nb::handle tensor_class, nb::object owner, NodeId node) {
  PyTypeObject* type = Handle::checked_class(tensor_class);
  Graph& graph = nb::cast<Graph&>(owner);
  const auto locate = [&] {
    const Graph::Use use(graph);
    const Ref ref = graph.tape().whole_of(node);
    graph.add_reader(node);
    return graph.place(ref);
  };
  return Handle::make(type, Handle::InGraph{locate(), owner, &graph});
}

template <nb::object Graph::* member>
void set_hook(Graph& graph, nb::object hook) {
  if (hook.is_none()) hook.reset();
  const Graph::Use use(graph, true);
  std::swap(graph.*member, hook);
}

// The current graphs are a linked list of (graph, the thread that entered it, the entry before).
// `with` changes the list in native code, where no signal handler can leave it half changed.
nb::object current_entry() { return current_graph_variable().attr("get")(); }

nb::object enter_graph(nb::object graph) {
  current_graph_variable().attr("set")(nb::make_tuple(graph, thread_number(), current_entry()));
  return graph;
}

// Generators may leave their graphs out of order, so `graph` need not be the innermost.
nb::object without_graph(nb::handle entry, nb::handle graph) {
  if (entry.is_none()) return nb::none();
  if (graph.is(entry[0])) return entry[2];
  return nb::make_tuple(entry[0], entry[1], without_graph(entry[2], graph));
}

void exit_graph(nb::handle graph, nb::args) {
  current_graph_variable().attr("set")(without_graph(current_entry(), graph));
}

}  // namespace

void bind_graph(nb::module_& module) {
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<std::shared_ptr<Pool>, bool, bool>(), "pool"_a, "grad"_a, "batching"_a)
      .def("__enter__", enter_graph)
      .def("__exit__", exit_graph)
      .def("_evaluate", &Graph::evaluate)
      .def("_release_weights", &Graph::release_weights, "renewable"_a)
      .def("_length", &Graph::length)
      .def("_truncate", &Graph::truncate, "length"_a)
      .def("_forget", &Graph::forget)
      .def("_close", &Graph::close, "reason"_a)
      .def("_closed", &Graph::closed)
      .def("_counts",
           [](Graph& self) {
             const auto counts = self.counts();
             return nb::make_tuple(counts.nodes, counts.kernel_calls);
           })
      .def("_before_computing", set_hook<&Graph::before_computing>, "hook"_a.none())
      .def("_after_recording", set_hook<&Graph::after_recording>, "hook"_a.none())
      .def("_export", export_graph)
      .def("_outline", export_outline)
      .def("_tally", tally);
  module.def("gradient_of", gradient_of);
  module.def("tensor_at", tensor_at);
  module.def("set_input", set_input);
  module.def("backward", backward, "loss"_a.none(), "tensor_class"_a);
}

}  // namespace plait

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "bindings/arrays.h"
#include "bindings/export.h"
#include "bindings/handle.h"
#include "bindings/module/bind.h"
#include "bindings/random.h"
#include "bindings/recording.h"

namespace plait {
namespace {

using namespace nb::literals;

const Handle::InGraph& recorded(nb::handle tensor, const char* role) {
  if (const Handle::InGraph* place = Handle::of(tensor).in_graph()) return *place;
  fail(Fault::state, "expected ", role,
       " that was computed in a graph, got a constant or a parameter; compute it inside `with "
       "plait.Graph():`");
}

void set_input(nb::handle input, nb::handle array) try {
  const Handle::InGraph& place = recorded(input, "an input");
  place.graph->set_input(place, from_numpy(array));
} catch (const Error& error) {
  throw error.in("set");
}

// With no cotangent, the output is a loss.
void check_seed(const Type& type, nb::handle cotangent) {
  if (cotangent.is_none()) {
    if (type.size == 1 && type.dtype == DType::float32) return;
    fail(Fault::value, "expected a loss of one float32 number, got ", dtype_name(type.dtype),
         " of shape ", type.shape, "; sum or average it first");
  }
  const Type& given = Handle::of(cotangent).type();
  if (type.dtype == DType::float32 && given.shape == type.shape) return;
  fail(Fault::value, "expected a float32 output and a cotangent of its shape, got ",
       dtype_name(type.dtype), " of shape ", type.shape, " and ", given.shape);
}

GradientRequest::Seed seed_of(Ref output, nb::handle cotangent) {
  check_seed(*output.type, cotangent);
  if (cotangent.is_none()) return {output, nullptr};
  return {output, Handle::of(cotangent).constant()};
}

// Work on constants outside a graph leaves no record, so any later result may have come from it.
void refuse_if_used_outside(const Tape& tape, const Array& constant) {
  const uint64_t first_use = constant.first_used_outside;
  for (const Tape::Source& source : tape.sources()) {
    if (first_use == 0 || source.weights || source.array->made_outside < first_use) continue;
    fail(Fault::value,
         "expected the constants in wrt to be used only in the graph, got one that was used before "
         "it too; move that work, such as a slice, inside the graph, or give it plait.tensor(x)");
  }
}

Ref find_in(Graph& graph, nb::handle tensor) {
  const Handle::InGraph& place = recorded(tensor, "a tensor");
  if (place.graph != &graph) {
    fail(Fault::state, "expected tensors of one graph, got tensors of two",
         graph.advice_on_mixing.empty() ? "" : "; ", graph.advice_on_mixing);
  }
  return graph.find(place);
}

Ref target_in(Graph& graph, nb::handle target) {
  const Handle& handle = Handle::of(target);
  const History* history = handle.history();
  if (history && history->follows_parameter()) {
    fail(Fault::value, "expected no view of a parameter in wrt; ask for the parameter's gradient");
  }
  if (!history && !handle.in_graph()) refuse_if_used_outside(graph.tape(), *handle.constant());
  return handle.in_graph() ? find_in(graph, target) : handle.operand_in(graph, false);
}

// Gives a list of (parameter, rows, values, sum of squares), a list of the targets' gradients, and
// a list of whether each target was reached.
nb::tuple backward(nb::handle tensor_class, const std::string& name, nb::list outputs,
                   nb::list cotangents, nb::list targets, bool parameters) try {
  PyTypeObject* type = Handle::checked_class(tensor_class);
  Graph& graph = *recorded(outputs[0], cotangents[0].is_none() ? "a loss" : "an output").graph;
  const Graph::Use use(graph);
  GradientRequest request{.parameters = parameters};
  std::vector<Views::Id> seed_views, target_views;
  for (size_t at = 0; at < outputs.size(); ++at) {
    request.seeds.push_back(seed_of(find_in(graph, outputs[at]), cotangents[at]));
    if (targets.size() > 0) seed_views.push_back(Handle::of(outputs[at]).view());
  }
  for (nb::handle target : targets) {
    request.targets.push_back(target_in(graph, target));
    target_views.push_back(Handle::of(target).view());
  }
  const GradientResult result = graph.backward(std::move(request), seed_views, target_views);
  nb::list of_parameters, of_targets, reached;
  for (const Gradient& gradient : result.parameters) {
    of_parameters.append(
        nb::make_tuple(graph.parameter_at(gradient.source),
                       gradient.rows ? Handle::make(type, gradient.rows) : nb::none(),
                       Handle::make(type, gradient.values), gradient.sum_squares));
  }
  for (const auto& gradient : result.targets) of_targets.append(Handle::make(type, gradient));
  for (const bool flag : result.reached) reached.append(flag);
  return nb::make_tuple(of_parameters, of_targets, reached);
} catch (const Error& error) {
  throw error.in(name);
}

// It checks what `backward` checks, but that each cotangent may be any tensor.
TapeReader read_tape(nb::handle tensor_class, const std::string& name, nb::list outputs,
                     nb::list cotangents, nb::list targets) try {
  const Handle::InGraph& place =
      recorded(outputs[0], cotangents[0].is_none() ? "a loss" : "an output");
  Graph& graph = *place.graph;
  const Graph::Use use(graph);
  graph.evaluator().require_gradients();
  for (size_t at = 0; at < outputs.size(); ++at) {
    check_seed(*find_in(graph, outputs[at]).type, cotangents[at]);
  }
  std::vector<Views::Tensor> found;
  for (nb::handle target : targets) {
    found.push_back({target_in(graph, target), Handle::of(target).view()});
    Views::refuse_if_reused(graph.tape()[found.back().ref.node].signature);
  }
  return {Handle::checked_class(tensor_class), place.owner, std::move(found)};
} catch (const Error& error) {
  throw error.in(name);
}

// The nodes from `first` on are a block, which has given these tensors.
void recompute(Graph& graph, NodeId first, nb::list results) {
  const Graph::Use use(graph);
  if (!graph.tape().with_gradients || graph.checks_finite()) return;
  std::vector<NodeId> nodes;
  for (nb::handle result : results) nodes.push_back(find_in(graph, result).node);
  graph.evaluator().recompute(first, nodes);
}

// Whether the tensors are computed from a float constant that entered the graph from `first` on.
bool uses_constant_from(Graph& graph, NodeId first, nb::iterable tensors) {
  const Graph::Use use(graph);
  std::vector<NodeId> roots;
  for (nb::handle tensor : tensors) roots.push_back(graph.find(recorded(tensor, "a tensor")).node);
  return graph.evaluator().uses_constant_from(first, roots);
}

// Whether a gradient could flow from any of the nodes to any of the tensors.
bool any_depends_on(Graph& graph, const std::vector<NodeId>& nodes, nb::iterable tensors) {
  const Graph::Use use(graph);
  std::vector<NodeId> targets;
  for (nb::handle tensor : tensors)
    targets.push_back(Handle::of(tensor).operand_in(graph, false).node);
  return graph.evaluator().any_depends_on(nodes, targets);
}

// Gives the number of steps that had been taken before the version that it holds, or None.
nb::object hold_weights(Graph& graph) {
  const std::shared_ptr<WeightSnapshot> snapshot = graph.snapshot();
  return snapshot ? nb::object(nb::int_(snapshot->steps())) : nb::none();
}

nb::object tensor_at(nb::handle tensor_class, nb::object owner, NodeId node) {
  PyTypeObject* type = Handle::checked_class(tensor_class);
  Graph& graph = nb::cast<Graph&>(owner);
  const auto locate = [&] {
    const Graph::Use use(graph);
    graph.evaluator().undo_passes();
    return graph.add_handle(graph.tape().whole_of(node));
  };
  return Handle::make(type, Handle::InGraph{locate(), owner, &graph});
}

template <nb::object Graph::* member>
void set_hook(Graph& graph, nb::object hook) {
  if (hook.is_none()) hook.reset();
  const Graph::Use use(graph, true);
  std::swap(graph.*member, hook);
  graph.takes_programs = graph.runs_passes && !graph.after_recording;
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
      .def(nb::init<std::shared_ptr<Pool>, bool, bool, bool>(), "pool"_a, "grad"_a, "batching"_a,
           "passes"_a)
      .def("__enter__", enter_graph)
      .def("__exit__", exit_graph)
      .def("_use_bfloat16",
           [](Graph& self) {
             const Graph::Use use(self);
             self.tape().precision = Precision::bfloat16;
           })
      .def("_evaluate", &Graph::evaluate)
      .def("_check_finite", &Graph::check_finite, "origin"_a)
      .def("_release_weights", [](Graph& self) { self.release_weights(false); })
      .def("_renew_weights", [](Graph& self) { self.release_weights(true); })
      .def("_any_depends_on", any_depends_on)
      .def("_hold_weights", hold_weights)
      .def("_share_weights_of", &Graph::share_weights_of, "other"_a, "open"_a = true)
      .def("_uses_constant_from", uses_constant_from)
      .def("_length",
           [](Graph& self) {
             const Graph::Use use(self);
             return self.tape().size();
           })
      .def("_work",
           [](Graph& self) {
             const Graph::Use use(self, true);
             return self.tape().work();
           })
      .def("_take_memory_shortage",
           [](Graph& self) {
             const Graph::Use use(self);
             return self.evaluator().take_memory_shortage();
           })
      .def("_recompute", recompute, "first"_a, "results"_a)
      .def("_checkpoint", &Graph::checkpoint)
      .def("_truncate", &Graph::truncate, "length"_a)
      .def("_draw_key", draw_key_in)
      .def("_forget", &Graph::forget)
      .def("_close", &Graph::close, "reason"_a)
      .def("_closed", &Graph::closed)
      .def("_counts",
           [](Graph& self) {
             const auto counts = self.counts();
             return nb::make_tuple(counts.nodes, counts.kernel_calls);
           })
      .def("_before_computing", set_hook<&Graph::before_computing>, "hook"_a.none())
      .def("_after_computing", set_hook<&Graph::after_computing>, "hook"_a.none())
      .def("_after_recording", set_hook<&Graph::after_recording>, "hook"_a.none())
      .def_ro("_serial", &Graph::serial)
      .def_rw("_advice_on_mixing", &Graph::advice_on_mixing)
      .def("_export", export_graph)
      .def("_outline", export_outline)
      .def("_tally", tally);
  nb::class_<TapeReader>(module, "TapeReader")
      .def("targets", &TapeReader::targets)
      .def("leads_on", &TapeReader::leads_on)
      .def("is_made_from", &TapeReader::is_made_from)
      .def("node", &TapeReader::node);
  module.def("read_tape", read_tape);
  module.def("derivative", export_derivative);
  module.def("tensor_at", tensor_at);
  module.def("set_input", set_input);
  module.def("backward", backward, "tensor_class"_a, "name"_a, "outputs"_a, "cotangents"_a,
             "targets"_a, "parameters"_a = true);
}

}  // namespace plait

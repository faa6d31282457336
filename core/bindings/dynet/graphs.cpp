// DyNet's calls on the current graph that every training step makes.
#include "bindings/dynet/graphs.h"

#include "bindings/module/bind.h"
#include "bindings/random.h"

namespace plait {
namespace {

// Threads, and the examples of a `plait.map`, may share a graph. Each has a latest loss of its own.
auto own_loss(Graph& graph, uint64_t example = example_key()) {
  return std::ranges::find_if(graph.latest_losses, [=](const Graph::Loss& loss) {
    return loss.thread == thread_number() && loss.example == example;
  });
}

// Gives (loss, full), or None. A caller that has no loss of its own gets one from outside any
// example.
nb::object latest_loss(nb::handle tensor_class, nb::object owner) try {
  Graph& graph = nb::cast<Graph&>(owner);
  const Graph::Use use(graph);
  auto loss = own_loss(graph);
  if (loss == graph.latest_losses.end()) {
    loss = std::ranges::find(graph.latest_losses, uint64_t{0}, &Graph::Loss::example);
  }
  if (loss == graph.latest_losses.end()) return nb::none();
  const Handle::InGraph place{graph.add_handle(graph.find(loss->place)), owner, &graph};
  return nb::make_tuple(Handle::make(Handle::checked_class(tensor_class), place), loss->full);
} catch (const Error& error) {
  throw error.in("gradient");
}

void forget_loss(Graph& graph) {
  const Graph::Use use(graph, true);
  if (const auto loss = own_loss(graph); loss != graph.latest_losses.end()) {
    graph.latest_losses.erase(loss);
  }
}

// The context whose variables this thread sees now. Python's `copy_context` gives only a copy.
nb::object current_context() {
  PyObject* context = PyThreadState_Get()->context;
  return context ? nb::borrow(context) : nb::none();
}

// An asyncio task inherits its parent's graph, and must get another when it renews that.
bool was_made_in_this_context(nb::handle own_graph) {
  PyObject* entry = nullptr;
  if (PyContextVar_Get(own_graph.ptr(), Py_None, &entry) < 0) throw nb::python_error();
  const auto held = nb::steal<nb::tuple>(entry);
  return call_python(held[2], {}).is(current_context());
}

// Empties the thread's own graph for the next step, if it can be reused as it is. It then draws as
// the next new graph would, from `streams`.
bool reuse_graph(const Frontend& frontend, nb::handle streams, bool bfloat16) {
  static const nb::handle state = PyUnicode_InternFromString("_dynet_state");
  if (this_threads(current_graph_variable())) return false;
  const nb::object owner = this_threads(frontend.own_graph);
  if (!owner || !was_made_in_this_context(frontend.own_graph)) return false;
  Graph& graph = nb::cast<Graph&>(owner);
  const Precision precision = bfloat16 ? Precision::bfloat16 : Precision::float32;
  if (graph.tape().precision != precision || !graph.restart()) return false;
  ++graph.version;
  restart_stream(owner, streams);
  nb::setattr(owner, state, nb::none());
  return true;
}

}  // namespace

void remember_loss(Graph& graph, const Graph::Place& place, bool full) {
  // This handle is never dropped, so no pass removes the loss if the graph is computed afresh.
  const Graph::Loss loss{thread_number(), example_key(), graph.add_handle(graph.find(place)), full};
  const auto known = own_loss(graph, loss.example);
  known == graph.latest_losses.end() ? graph.latest_losses.push_back(loss) : void(*known = loss);
}

void release_weights(const Frontend& frontend) {
  const nb::object owner = frontend.existing_graph();
  if (owner) nb::cast<Graph&>(owner).release_weights(true);
}

void bind_dynet_graphs(nb::module_& module) {
  module.def("latest_loss", latest_loss);
  module.def("forget_loss", forget_loss);
  module.def("current_context", current_context);
  module.def("reuse_graph", reuse_graph);
  module.def("release_weights", release_weights);
}

}  // namespace plait

// DyNet's calls on the current graph that every training step makes.
#include "bindings/dynet/graphs.h"

#include "bindings/module/bind.h"
#include "bindings/random.h"

namespace plait {
namespace {

// Whose loss it is, where threads or the examples of a `plait.map` share a graph.
uint64_t current_user() { return hash_step(thread_number(), example_key()); }

auto own_loss(Graph& graph) {
  return std::ranges::find(graph.latest_losses, current_user(), &Graph::Loss::user);
}

// Gives (loss, full), or None.
nb::object latest_loss(nb::handle tensor_class, nb::object owner) {
  Graph& graph = nb::cast<Graph&>(owner);
  const Graph::Use use(graph);
  const auto loss = own_loss(graph);
  if (loss == graph.latest_losses.end()) return nb::none();
  const Handle::InGraph place{graph.add_handle(graph.find(loss->place)), owner, &graph};
  return nb::make_tuple(Handle::make(Handle::checked_class(tensor_class), place), loss->full);
}

void forget_loss(Graph& graph) {
  const Graph::Use use(graph, true);
  if (const auto loss = own_loss(graph); loss != graph.latest_losses.end()) {
    graph.latest_losses.erase(loss);
  }
}

// Empties the thread's own graph for the next step, if it can be reused as it is. It then draws as
// the next new graph would, from `streams`.
bool reuse_graph(const Frontend& frontend, nb::handle streams, bool bfloat16) {
  static const nb::handle state = PyUnicode_InternFromString("_dynet_state");
  if (this_threads(current_graph_variable())) return false;
  const nb::object owner = this_threads(frontend.own_graph);
  if (!owner) return false;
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
  // It counts as held, so that no pass removes it.
  const Graph::Loss loss{current_user(), graph.add_handle(graph.find(place)), full};
  const auto known = own_loss(graph);
  known == graph.latest_losses.end() ? graph.latest_losses.push_back(loss) : void(*known = loss);
}

void release_weights(const Frontend& frontend) {
  const nb::object owner = frontend.existing_graph();
  if (!owner || nb::cast<Graph&>(owner).release_weights(true)) return;
  constexpr char message[] =
      "[dynet] the weights have changed so often in one graph that it keeps no more of their "
      "versions, and backward through earlier expressions may meet newer weights; call renew_cg() "
      "for each step";
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message, 1) < 0) throw nb::python_error();
}

void bind_dynet_graphs(nb::module_& module) {
  module.def("latest_loss", latest_loss);
  module.def("forget_loss", forget_loss);
  module.def("reuse_graph", reuse_graph);
  module.def("release_weights", release_weights);
}

}  // namespace plait

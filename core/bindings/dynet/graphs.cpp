// DyNet's calls on the current graph that every training step makes.
#include "bindings/dynet/graphs.h"

#include "bindings/module/bind.h"
#include "bindings/random.h"

namespace plait {
namespace {

// What DyNet's API keeps with a graph.
struct GraphNotes {
  struct Loss {
    uint64_t thread, example;
    Graph::Place place;
    bool full;
  };

  // Threads, and the examples of a `plait.map`, may share a graph. Each has a latest loss of its
  // own.
  auto own_loss(uint64_t example = example_key()) {
    return std::ranges::find_if(losses, [=](const Loss& loss) {
      return loss.thread == thread_number() && loss.example == example;
    });
  }

  uint64_t version = 0;      // How many calls of `renew_cg` came before this graph.
  std::vector<Loss> losses;  // Of the latest calls of `backward`. They need a Use of the graph.
  NodeId end_of_losses = 0;  // Of those since the last update.
  nb::object state = nb::none();  // Python's `GraphState`, once there is one.
};

// They are made at first use, and lie among the graph's attributes.
GraphNotes& notes_of(nb::handle graph) {
  static const nb::handle key = PyUnicode_InternFromString("_dynet_notes");
  const nb::object attributes = checked(PyObject_GenericGetDict(graph.ptr(), nullptr));
  PyObject* found = PyDict_GetItem(attributes.ptr(), key.ptr());
  if (!found) found = PyDict_SetDefault(attributes.ptr(), key.ptr(), nb::cast(GraphNotes{}).ptr());
  if (!found) throw nb::python_error();
  return *nb::inst_ptr<GraphNotes>(found);
}

// Gives (loss, full), or None. A caller that has no loss of its own gets one from outside any
// example.
nb::object latest_loss(nb::handle tensor_class, nb::object owner) try {
  Graph& graph = nb::cast<Graph&>(owner);
  const Graph::Use use(graph);
  GraphNotes& notes = notes_of(owner);
  auto loss = notes.own_loss();
  if (loss == notes.losses.end()) {
    loss = std::ranges::find(notes.losses, uint64_t{0}, &GraphNotes::Loss::example);
  }
  if (loss == notes.losses.end()) return nb::none();
  const Handle::InGraph place{graph.add_handle(graph.find(loss->place)), owner, &graph};
  return nb::make_tuple(Handle::make(Handle::checked_class(tensor_class), place), loss->full);
} catch (const Error& error) {
  throw error.in("gradient");
}

void forget_loss(nb::handle owner) {
  GraphNotes& notes = notes_of(owner);
  const Graph::Use use(nb::cast<Graph&>(owner), true);
  if (const auto loss = notes.own_loss(); loss != notes.losses.end()) notes.losses.erase(loss);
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

// Its one item is None, or a weak reference to the graph that any thread has renewed last.
nb::handle latest_renewed() {
  static const nb::handle slot = nb::list(nb::make_tuple(nb::none())).release();
  return slot;
}

std::atomic<uint64_t> renewals{0};  // By all threads, so that no two graphs have one version.

void note_start(nb::handle graph, bool is_renewal) {
  notes_of(graph).version = is_renewal ? ++renewals : renewals.load();
  PyList_SetItem(latest_renewed().ptr(), 0, nb::weakref(graph).release().ptr());
}

// For a thread that has no graph of its own: that of the task which handed it its work, or else
// the latest. None if there is neither.
nb::object followed_graph(const Frontend& frontend) {
  const nb::object inherited = frontend.own_graph.attr("get")();
  if (!inherited.is_none() && !nb::cast<Graph&>(inherited[0]).closed()) return inherited[0];
  const nb::object reference = latest_renewed()[0];
  return reference.is_none() ? reference : call_python(reference, {});
}

uint64_t version(const Frontend& frontend) {
  const nb::object own = this_threads(frontend.own_graph);
  const nb::object graph = own ? own : followed_graph(frontend);
  return graph.is_none() ? 0 : notes_of(graph).version;
}

// The current graph's `GraphState`, or NotImplemented if it has none or an example has its own.
nb::object current_state(const Frontend& frontend) {
  const nb::object graph = in_example() ? nb::object() : frontend.existing_graph();
  nb::object state = graph ? notes_of(graph).state : nb::none();
  return state.is_none() ? nb::not_implemented() : state;
}

// Empties the thread's own graph for the next step, if it can be reused as it is. It then draws as
// the next new graph would, from `streams`.
bool reuse_graph(const Frontend& frontend, nb::handle streams, bool bfloat16) {
  if (this_threads(current_graph_variable())) return false;
  const nb::object owner = this_threads(frontend.own_graph);
  if (!owner || !was_made_in_this_context(frontend.own_graph)) return false;
  Graph& graph = nb::cast<Graph&>(owner);
  const Precision precision = bfloat16 ? Precision::bfloat16 : Precision::float32;
  if (graph.tape().precision != precision || !graph.restart()) return false;
  restart_stream(owner, streams);
  note_start(owner, true);
  GraphNotes& notes = notes_of(owner);
  notes.state = nb::none();
  const Graph::Use use(graph);
  notes.losses.clear();
  notes.end_of_losses = 0;
  return true;
}

}  // namespace

NodeRange remember_loss(Graph& graph, const Handle::InGraph& place, bool full) {
  // This handle is never dropped, so no pass removes the loss if the graph is computed afresh.
  const Graph::Place kept = graph.add_handle(graph.find(place));
  const GraphNotes::Loss loss{thread_number(), example_key(), kept, full};
  GraphNotes& notes = notes_of(place.owner);
  const auto known = notes.own_loss(loss.example);
  known == notes.losses.end() ? notes.losses.push_back(loss) : void(*known = loss);
  if (this_threads(current_graph_variable())) return {};
  const NodeId end = kept.ref.node + 1, first = notes.end_of_losses;
  notes.end_of_losses = std::max(first, end);
  return {std::min(first, end), end};
}

void release_weights(const Frontend& frontend) {
  if (const nb::object entered = this_threads(current_graph_variable())) {
    return nb::cast<Graph&>(entered).release_weights(true);
  }
  const nb::object own = this_threads(frontend.own_graph);
  const nb::object owner = own ? own : followed_graph(frontend);
  if (owner.is_none()) return;
  Graph& graph = nb::cast<Graph&>(owner);
  const Graph::Use use(graph, true);
  graph.tape().share_snapshot(nullptr);
  notes_of(owner).end_of_losses = 0;
}

void bind_dynet_graphs(nb::module_& module) {
  nb::class_<GraphNotes>(module, "GraphNotes")
      .def_rw("state", &GraphNotes::state, nb::arg().none());
  module.def("notes_of", notes_of, nb::rv_policy::reference);
  module.def("graph_version", version);
  module.def("current_state", current_state);
  module.def("latest_loss", latest_loss);
  module.def("forget_loss", forget_loss);
  module.def("current_context", current_context);
  module.def("note_start", note_start);
  module.def("followed_graph", followed_graph);
  module.def("reuse_graph", reuse_graph);
  module.def("release_weights", release_weights);
}

}  // namespace plait

#include "bindings/compile/compiled.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "bindings/compile/arguments.h"
#include "bindings/compile/guard.h"
#include "bindings/random.h"
#include "bindings/recording.h"
#include "graph/trace.h"
#include "passes/program.h"

namespace plait {
namespace {

thread_local uint64_t reads = 0;

// Which of a program's nodes use an argument that is a view is told by the elements that they read.
class ViewArguments {
 public:
  // Throws if a view shares elements with another argument.
  ViewArguments(Graph& graph, const Arguments& arguments) : graph_(graph) {
    if (!arguments.has_view || !graph.tape().with_gradients) return;
    for (nb::handle tensor : arguments.tensors) {
      const Handle& handle = Handle::of(tensor);
      if (std::holds_alternative<Handle::Parameter>(handle.target)) continue;
      const Views::Tensor next{handle.operand_in(graph, false), handle.view()};
      for (const Views::Tensor& other : tensors_) {
        if (other.view == next.view || !Views::overlap(other.ref, next.ref)) continue;
        fail(Fault::value, "expected arguments that share no elements");
      }
      tensors_.push_back(next);
    }
  }

  void replace_with(Ref ref, Views::Id view) {
    tensors_.clear();
    if (view) tensors_.push_back({ref, view});
  }
  // The program has just recorded the nodes from `first` on.
  [[gnu::always_inline]] void note(NodeId first) const {
    for (const auto& [ref, view] : tensors_) {
      if (view)
        graph_.views.note({view, Views::any_slot, ref, {first, NodeId(graph_.tape().size())}});
    }
  }
  // One of plait's own functions, such as DyNet's `pick_range`, may give a part of an argument.
  void note_if_view(Handle& output, NodeId first) const {
    auto& place = std::get<Handle::InGraph>(output.target);
    if (place.ref.node >= first || !graph_.tape().with_gradients) return;
    const auto is_source = [&](const Views::Tensor& one) {
      return Views::overlap(one.ref, place.ref);
    };
    const auto source = std::ranges::find_if(tensors_, is_source);
    place.view = graph_.views.add(source == tensors_.end() ? 0 : source->view);
  }

 private:
  Graph& graph_;
  SmallVector<Views::Tensor, 8> tensors_;
};

// A program, and how its inputs and outputs meet Python's objects.
class Traced {
 public:
  // `arguments` are the tensors that the function was traced with, and `keys` the placeholders of
  // its random draws. `assemble` makes its result from a list of the outputs. If it is None the
  // result is the one output, and if it is `tuple` the call is spared. Only plait's own
  // functions have no guard.
  Traced(Graph& graph, const std::vector<nb::object>& arguments,
         const std::vector<nb::object>& keys, const std::vector<nb::object>& outputs,
         nb::object assemble, std::shared_ptr<const Guard> guard)
      : guard_(std::move(guard)), assemble_(std::move(assemble)), key_count_(keys.size()) {
    const Graph::Use use(graph);
    std::vector<Ref> refs;
    for (nb::handle output : outputs) {
      refs.push_back(graph.find(*Handle::of(output).in_graph()));
      output_classes_.push_back(nb::borrow(output.type()));
      const auto same =
          std::ranges::find_if(arguments, [&](nb::handle one) { return one.is(output); });
      passed_on_.push_back(same == arguments.end() || !guard_
                               ? std::nullopt
                               : std::optional(same - arguments.begin()));
    }
    if (guard_) refuse_aliases(graph.tape(), outputs, refs);
    program_.emplace(graph.tape(), refs);
    for (nb::handle argument : arguments) {
      const auto same = [&](nb::handle other) { return other.is(argument); };
      repeats_data_ |=
          Handle::of(argument).in_graph() && std::ranges::count_if(arguments, same) > 1;
    }
    serves_any_lengths =
        !graph.has_shown_lengths && !graph.tape().has_views && !program_->has_fixed_lengths();
    for (NodeId leaf : program_->inputs())
      inputs_.push_back(input_for(graph, leaf, arguments, keys));
  }

  // Records it in `owner`, and gives the function's result.
  nb::object call(const nb::object& owner, Graph& graph, const Arguments& arguments) const {
    // Draws come from the current graph, which need not be that of the arguments.
    if (key_count_ > 0 && guard_ && !owner.is(this_threads(current_graph_variable()))) {
      fail(Fault::state, "expected the current graph");
    }
    const Timed timed(Timed::recording);
    const size_t count = output_classes_.size();
    nb::object outputs =
        assemble_.is_none() ? nb::object() : checked(PyTuple_New(Py_ssize_t(count)));
    {
      const Graph::Use use(graph);
      const ViewArguments views(graph, arguments);
      SmallVector<int64_t> keys(key_count_);
      for (int64_t& key : keys) key = draw_key_in(owner);
      const LocalBuffer<Tape::Input> values(program_->value_count());
      bind_inputs(graph, arguments, keys, values.data());
      const auto first = NodeId(graph.tape().size());
      program_->record(graph.tape(), values.data());
      views.note(first);
      for (size_t at = 0; at < count; ++at) {
        nb::object output =
            passed_on_[at]
                ? arguments.tensors.at(*passed_on_[at])
                : wrap(owner, graph, program_->output(graph.tape(), values.data(), at), at);
        if (!guard_) views.note_if_view(Handle::of(output), first);
        if (!outputs) return output;
        PyTuple_SET_ITEM(outputs.ptr(), at, output.release().ptr());
      }
    }
    return assembled(std::move(outputs));
  }

  // Whether the function's last `state_size` tensor arguments are a state that it gives back in the
  // same form, so that it can loop with no Python between the steps.
  bool can_loop(nb::handle state, size_t state_size) const {
    const bool same_form = PyTuple_CheckExact(state.ptr())
                               ? gives_tuple() && nb::len(state) == state_size
                               : assemble_.is_none();
    return same_form && key_count_ == 0 && !repeats_data_ && state_size == output_classes_.size() &&
           state_size > 0;
  }

  // Steps through `inputs` from `at`, for as long as the types stay as they are, and appends each
  // state's first tensor to `firsts`. The arguments are those of the first step. Gives the last
  // state.
  nb::object loop(const nb::object& owner, Graph& graph, const Arguments& arguments,
                  const nb::tuple& inputs, size_t& at, nb::list& firsts) const {
    const Timed timed(Timed::recording);
    const size_t state_size = output_classes_.size(),
                 first = arguments.tensors.size() - state_size - 1;
    nb::object state = checked(PyTuple_New(Py_ssize_t(state_size)));
    {
      const Graph::Use use(graph);
      Tape& tape = graph.tape();
      ViewArguments views(graph, arguments);
      const LocalBuffer<Tape::Input> buffer(program_->value_count());
      Tape::Input* values = buffer.data();
      bind_inputs(graph, arguments, {}, values);
      const LocalBuffer<Tape::Input> moving(1 + state_size);
      for (size_t k = 0; k <= state_size; ++k) {
        moving[k] = Handle::of(arguments.tensors[first + k]).input_in(graph, false);
      }
      SmallVector<std::pair<size_t, size_t>> moves;  // To `values`, from `moving`.
      for (size_t k = 0; k < inputs_.size(); ++k) {
        const Input& input = inputs_[k];
        if (input.kind == Input::argument && input.index >= first)
          moves.emplace_back(k, input.index - first);
      }
      for (bool steady = true; steady;) {
        const auto first_node = NodeId(tape.size());
        program_->record(tape, values);
        views.note(first_node);
        for (size_t k = 0; k < state_size; ++k) {
          const Type* before = moving[1 + k].type;
          moving[1 + k].set(program_->output(tape, values, k));
          steady &= moving[1 + k].type == before;
        }
        firsts.append(wrap(owner, graph, moving[1], 0));
        const Handle* next =
            ++at < inputs.size() ? Handle::or_null(PyTuple_GET_ITEM(inputs.ptr(), at)) : nullptr;
        const Handle::InGraph* place = next ? next->in_graph() : nullptr;
        steady = steady && place && place->graph == &graph && place->ref.type == moving[0].type;
        if (steady) moving[0].set(tape.input(graph.find(*place)));
        if (steady) views.replace_with(moving[0].ref(), place->view);
        for (const auto& [to, from] : moves) values[to].set(moving[from]);
      }
      for (size_t k = 0; k < state_size; ++k) {
        PyTuple_SET_ITEM(state.ptr(), k, wrap(owner, graph, moving[1 + k], k).release().ptr());
      }
    }
    return assembled(std::move(state));
  }

  size_t steps() const { return program_->step_count(); }
  bool serves(const Arguments& arguments) const {
    if (!guard_) return true;
    const auto is_known = [&](nb::handle tensor) { return guard_->has_tensor(tensor); };
    return guard_->holds() && std::ranges::none_of(arguments.tensors, is_known);
  }

  bool serves_any_lengths;

 private:
  // A call's outputs are tensors of their own, so `wrt` could not tell them from their sources.
  void refuse_aliases(const Tape& tape, const std::vector<nb::object>& outputs,
                      std::span<const Ref> refs) const {
    for (size_t at = 0; at < refs.size(); ++at) {
      if (passed_on_[at]) continue;
      const Node& node = tape[refs[at].node];
      const auto overlaps = [&](const Ref& other) { return Views::overlap(other, refs[at]); };
      bool has_other_uses = std::ranges::count_if(refs, overlaps) > 1;
      for (NodeId id = refs[at].node; id < tape.size(); ++id) {
        const Signature* user = tape[id].signature;
        for (size_t slot = 0; user && slot < user->operands.size(); ++slot) {
          has_other_uses |= overlaps({tape[id].operands[slot], user->operands[slot]});
        }
      }
      if (node.signature && !(Handle::of(outputs[at]).view() && has_other_uses)) continue;
      fail(Fault::value, "it returns a view of an argument, or of a tensor that has other uses");
    }
  }

  struct Input {
    enum Kind { argument, key, parameter, constant } kind;
    size_t index = 0;      // Of an argument or a key.
    bool by_rows = false;  // For a parameter, whether an argument or not.
    nb::object owner;      // A weak reference to a parameter that is no argument.
    std::shared_ptr<Array> array;
  };

  static Input input_for(Graph& graph, NodeId leaf, const std::vector<nb::object>& arguments,
                         const std::vector<nb::object>& keys) {
    const Node& node = graph.tape()[leaf];
    if (node.kind == Node::Kind::constant) {
      return {.kind = Input::constant, .array = graph.tape().sources()[node.source].array};
    }
    const bool is_placeholder = node.kind == Node::Kind::placeholder;
    const auto is_leaf = [&](nb::handle tensor) {
      const Handle::InGraph* place = Handle::of(tensor).in_graph();
      return is_placeholder ? place && place->ref.node == leaf
                            : tensor.is(graph.parameter_at(node.source));
    };
    const bool by_rows = node.kind == Node::Kind::table;
    if (const auto found = std::ranges::find_if(arguments, is_leaf); found != arguments.end()) {
      return {Input::argument, size_t(found - arguments.begin()), by_rows};
    }
    if (is_placeholder) {
      const auto found = std::ranges::find_if(keys, is_leaf);
      if (found == keys.end()) fail(Fault::value, "expected each placeholder to be an input");
      return {Input::key, size_t(found - keys.begin())};
    }
    const nb::handle parameter = graph.parameter_at(node.source);
    return {Input::parameter, 0, by_rows, checked(PyWeakref_NewRef(parameter.ptr(), nullptr))};
  }

  void bind_inputs(Graph& graph, const Arguments& arguments, std::span<const int64_t> keys,
                   Tape::Input* value) const {
    Tape& tape = graph.tape();
    program_->add_literals(tape, value);
    for (const Input& input : inputs_) {
      if (input.kind == Input::constant) [[unlikely]] {
        *value++ = tape.input(tape.constant(input.array));
        continue;
      }
      if (input.kind == Input::key) {
        *value++ = tape.input(tape.literal(keys[input.index]));
        continue;
      }
      const nb::object given =
          input.kind == Input::argument ? arguments.tensors.at(input.index) : referent(input.owner);
      if (!given || given.is_none()) fail(Fault::state, "expected the parameters that were traced");
      value++->set(reinterpret_cast<Handle*>(given.ptr())->input_in(graph, input.by_rows));
    }
  }

  nb::object wrap(const nb::object& owner, Graph& graph, const Tape::Input& input,
                  size_t output) const {
    auto* type = reinterpret_cast<PyTypeObject*>(output_classes_[output].ptr());
    return nb::steal(Handle::make(type, owner, graph, input));
  }

  bool gives_tuple() const { return assemble_.ptr() == reinterpret_cast<PyObject*>(&PyTuple_Type); }

  nb::object assembled(nb::object outputs) const {
    if (assemble_.is_none()) return nb::borrow(PyTuple_GET_ITEM(outputs.ptr(), 0));
    return gives_tuple() ? outputs : call_python_with(assemble_, outputs);
  }

  std::optional<Program> program_;
  std::vector<Input> inputs_;
  std::vector<nb::object> output_classes_;
  std::vector<std::optional<size_t>> passed_on_;  // For an output that is an argument: which one.
  std::shared_ptr<const Guard> guard_;
  nb::object assemble_;
  size_t key_count_;
  bool repeats_data_ = false;  // One placeholder stood for several arguments.
};

// The base of Python's `Compiled`.
struct TraceCache {
  nb::dict traces;
  Arguments::RecentKeys recent_keys;
  // A frontend's own graph, if it has one: where a call on parameters alone is recorded.
  nb::object own_graph;
  std::atomic<uint64_t> calls{0};
  std::atomic<bool> any_lengths{false};  // The kind of key that last found a trace.
};

// Where a call is to be recorded, and its trace if there is one yet.
struct Lookup {
  Lookup(nb::handle self, const Arguments& arguments) {
    owner = arguments.place ? arguments.place->owner : this_threads(current_graph_variable());
    TraceCache& cache = *nb::inst_ptr<TraceCache>(self);
    if (!owner && cache.own_graph) owner = this_threads(cache.own_graph);
    if (!owner || arguments.several_graphs) return;
    graph = arguments.place ? arguments.place->graph : &nb::cast<Graph&>(owner);
    if (!graph->takes_programs) return;
    static const nb::handle train = PyUnicode_InternFromString("train");
    const bool trains = nb::bool_(nb::getattr(owner, train)).ptr() == Py_True;
    const bool usual = cache.any_lengths.load(std::memory_order_relaxed);
    cache.calls.store(cache.calls.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    for (const bool any_lengths : {usual, !usual}) {
      nb::object& key = keys[any_lengths];
      {
        const nb::ft_object_guard guard(self);
        key = arguments.key(trains, any_lengths, cache.recent_keys);
      }
      has_unusual_argument = !key;
      if (!key) return;
      found = nb::steal(PyObject_GetItem(cache.traces.ptr(), key.ptr()));
      if (!found) PyErr_Clear();
      if (found.is_none()) {  // Such calls run as plain Python.
        found.reset();
        return;
      }
      if (found && traced()->serves(arguments)) {
        if (any_lengths != usual) cache.any_lengths = any_lengths;
        return;
      }
    }
    found.reset();
    is_new = true;
  }

  const Traced* traced() const { return found ? nb::inst_ptr<Traced>(found) : nullptr; }

  nb::object owner, found;
  nb::object keys[2];  // For just these lengths, and for any.
  Graph* graph = nullptr;
  bool has_unusual_argument = false, is_new = false;
};

nb::object call(nb::handle self, nb::handle positional, nb::handle keywords,
                const Arguments& arguments, const Lookup& lookup, bool may_convert = true) {
  const Traced* traced = lookup.traced();
  try {
    if (traced) return traced->call(lookup.owner, *lookup.graph, arguments);
  } catch (const Error&) {
    // The function itself will raise it, from the line at fault.
  }
  const bool converts = lookup.has_unusual_argument && may_convert;
  if (!keywords && !converts && !lookup.is_new) {
    static const nb::handle wrapped = PyUnicode_InternFromString("__wrapped__");
    return call_python(nb::getattr(self, wrapped),
                       {&PyTuple_GET_ITEM(positional.ptr(), 0), nb::len(positional)});
  }
  const nb::object named = keywords ? nb::borrow(keywords) : nb::dict();
  if (lookup.is_new) {
    const nb::tuple keys = nb::make_tuple(lookup.keys[0], lookup.keys[1]);
    return call_python_with(self.attr("_miss"), keys, lookup.owner, positional, named);
  }
  return call_python_with(self.attr(converts ? "_convert" : "_run_plain"), positional, named);
}

// A call in which other arguments stand in for the given ones, unless it runs as Python.
nb::object call_as(nb::handle self, nb::tuple stand_ins, nb::dict named_stand_ins,
                   nb::tuple positional, nb::dict keywords) {
  const Arguments arguments(stand_ins, named_stand_ins.ptr());
  return call(self, positional, keywords, arguments, Lookup(self, arguments), false);
}

// Calls function(*leading, x, state) for each x, and gives (each state's first tensor, the last
// state).
nb::tuple scan(nb::handle self, nb::iterable given, nb::object state, nb::args leading) {
  const nb::tuple inputs(given);
  nb::list firsts;
  for (size_t at = 0; at < inputs.size();) {
    const nb::object positional = leading + nb::make_tuple(inputs[at], state);
    const Arguments arguments(positional, nullptr);
    const Lookup lookup(self, arguments);
    const size_t state_size = PyTuple_CheckExact(state.ptr()) ? nb::len(state) : 1;
    const auto is_data = [](nb::handle tensor) {
      const Handle* handle = Handle::or_null(tensor);
      return handle && handle->in_graph();
    };
    const bool all_data =
        is_data(inputs[at]) &&
        (PyTuple_CheckExact(state.ptr()) ? std::all_of(state.begin(), state.end(), is_data)
                                         : is_data(state));
    if (const Traced* traced = lookup.traced();
        traced && all_data && traced->can_loop(state, state_size)) {
      const size_t start = at;
      try {
        state = traced->loop(lookup.owner, *lookup.graph, arguments, inputs, at, firsts);
        continue;
      } catch (const Error&) {
        // Types change only between loops, so plain Python can take this step or say what is wrong.
        if (at != start) throw;
      }
    }
    state = call(self, positional, nb::handle(), arguments, lookup);
    firsts.append(PyTuple_Check(state.ptr()) ? nb::object(state[0]) : state);
    ++at;
  }
  return nb::make_tuple(firsts, state);
}

PyObject* call_slot(PyObject* self, PyObject* positional, PyObject* keywords) {
  return guarded([=] {
    const Arguments arguments(positional, keywords);
    return call(self, positional, keywords, arguments, Lookup(self, arguments));
  });
}

nb::object placeholder(nb::handle tensor_class, nb::object owner, const std::vector<int64_t>& shape,
                       uint8_t dtype) {
  Graph& graph = nb::cast<Graph&>(owner);
  const Type type(Shape(shape), std::min(DType(dtype), DType::float32));
  const Graph::Use use(graph);
  return Handle::make(
      Handle::checked_class(tensor_class),
      Handle::InGraph{graph.add_handle(graph.tape().placeholder(type)), owner, &graph});
}

}  // namespace

void before_read(bool may_change) {
  ++reads;
  if (!may_change) return;
  const nb::object graph = this_threads(current_graph_variable());
  if (graph && nb::cast<Graph&>(graph).is_trace) fail(Fault::state, "it reads a value");
}

void bind_compiled(nb::module_& module) {
  using Objects = const std::vector<nb::object>&;
  nb::class_<Guard>(module, "Guard")
      .def(nb::init<nb::iterable, Objects>())
      .def("holds", &Guard::holds);
  nb::class_<Traced>(module, "Traced")
      .def(nb::init<Graph&, Objects, Objects, Objects, nb::object, std::shared_ptr<const Guard>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def_ro("serves_any_lengths", &Traced::serves_any_lengths)
      .def_prop_ro("steps", &Traced::steps);
  module.def("count_reads", [] { return reads; });
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_slot)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(bind_as_method)},
                                {}};
  nb::class_<TraceCache>(module, "TraceCache", nb::type_slots(slots))
      .def(nb::init<>())
      .def_ro("_traces", &TraceCache::traces)
      .def_prop_ro("_calls", [](const TraceCache& self) { return self.calls.load(); })
      .def_rw("_own_graph", &TraceCache::own_graph)
      .def("_call_as", call_as)
      .def("_scan", scan, nb::arg("inputs"), nb::arg("state").none(), nb::arg("leading"));
  module.def("placeholder", placeholder);
  module.def("mark_as_trace", [](Graph& graph) {
    graph.is_trace = true;
    graph.tape().places_operations = false;
    // A compiled function inside another runs as Python, so the outer trace sees all that it uses.
    graph.takes_programs = false;
  });
}

}  // namespace plait

#include "bindings/recording.h"

#include "base/error.h"
#include "graph/trace.h"

namespace plait {
namespace {

std::atomic<uint64_t> operations_outside_graphs{0};

PyTypeObject* tensor_class(const Operation& operation) {
  return reinterpret_cast<PyTypeObject*>(operation.frontend->tensor_class.ptr());
}

bool is_number(PyObject* object) { return PyLong_Check(object) || PyFloat_Check(object); }

bool is_tensor(const Operation& operation, PyObject* object) {
  PyTypeObject *type = Py_TYPE(object), *wanted = tensor_class(operation);
  for (; type; type = type->tp_base) {
    if (type == wanted) return true;
  }
  return false;
}

int64_t as_int64(PyObject* integer) {
  int overflow = 0;
  const auto value = int64_t(PyLong_AsLongLongAndOverflow(integer, &overflow));
  if (overflow) fail(Fault::index, "expected an integer that fits int64, got a larger one");
  return value;
}

Ref literal(Tape& tape, PyObject* number) {
  if (!PyLong_Check(number)) return tape.literal(float(PyFloat_AS_DOUBLE(number)));
  if (PyBool_Check(number)) return tape.literal(number == Py_True);
  return tape.literal(as_int64(number));
}

[[noreturn, gnu::noinline]] void refuse_mixing(Graph& graph, Graph& other) {
  // A closed graph has a more telling complaint.
  for (Graph* either : {&graph, &other}) Graph::Use use(*either);
  const std::string& advice = graph.advice_on_mixing;
  fail(Fault::state, "expected tensors of one graph, got tensors of two; ",
       advice.empty() ? "plait.tensor(x) makes a constant that any graph can use" : advice);
}

// A graph for one operation that runs at once. Making one takes longer than a small operation does,
// so the process keeps the last, emptied, with its signatures.
struct ScratchGraph {
  ScratchGraph() : graph(spare.exchange(nullptr)) {
    if (!graph) graph = std::make_unique<Graph>(default_pool(), false, true, false);
  }
  ~ScratchGraph() try {
    // A custom operation's signature would keep its Python objects alive.
    if (!graph->tape().signatures.are_all_pure() || !graph->restart()) return;
    graph.reset(spare.exchange(graph.release()));
  } catch (const std::exception&) {
    return;  // The graph goes instead.
  }

  static inline std::atomic<Graph*> spare{nullptr};
  std::unique_ptr<Graph> graph;
};

// A call of an operation. With a fixed number of arguments, its loops unroll.
template <size_t count>
class Call {
 public:
  Call(const Operation& operation, std::span<PyObject* const, count> arguments,
       std::span<const int64_t> attributes)
      : operation_(operation), arguments_(arguments), attributes_(attributes) {}

  // Null unless each argument is a tensor, or a number at a position from `first_number` on.
  [[gnu::flatten, gnu::noinline]] nb::object run(size_t first_number) {
    if constexpr (count == std::dynamic_extent) handles_.resize(arguments_.size());
    const Handle::InGraph *place = nullptr, *stranger = nullptr;
#pragma GCC unroll 3
    for (size_t at = 0, end = arguments_.size(); at < end; ++at) {
      if (!is_tensor(operation_, arguments_[at])) {
        if (at < first_number || !is_number(arguments_[at])) return {};
        handles_[at] = nullptr;
        continue;
      }
      handles_[at] = reinterpret_cast<const Handle*>(arguments_[at]);
      if (const Handle::InGraph* own = handles_[at]->in_graph()) {
        if (!place) place = own;
        has_view_ |= own->view;
        if (place->graph != own->graph) stranger = own;
      }
    }
    if (stranger) refuse_mixing(*place->graph, *stranger->graph);
    if (place) return record_in(place->owner, *place->graph);
    const nb::object owner = operation_.frontend->current_graph();
    return owner ? record_in(owner, nb::cast<Graph&>(owner)) : run_at_once();
  }

 private:
  template <class T>
  using List = std::conditional_t<count == std::dynamic_extent, SmallVector<T, 64>,
                                  std::array<T, count == std::dynamic_extent ? 1 : count>>;

  Ref operand(Graph& graph, size_t at, size_t slot, bool after_floats) const {
    const Handle* handle = handles_[at];
    if (!handle) return number(graph, arguments_[at], slot, after_floats);
    const bool is_parameter = std::holds_alternative<Handle::Parameter>(handle->target);
    return handle->operand_in(
        graph, is_parameter && slot == 0 && operation_.primitive->reads_rows(attributes_));
  }

  Ref number(Graph& graph, PyObject* given, size_t slot, bool after_floats) const {
    Tape& tape = graph.tape();
    // The tape would convert the 1 of `1 - x` too, but by its slow path and into a second node.
    if (after_floats && PyLong_CheckExact(given) &&
        operation_.primitive->operand_dtype(slot, DType::int64, DType::float32) == DType::float32) {
      return tape.literal(float(as_int64(given)));
    }
    // One of NumPy's floats is a constant, as its arrays are, since it may have come from a tensor.
    if (PyFloat_CheckExact(given) || PyLong_Check(given) ||
        !(tape.with_gradients || graph.is_trace) || !operation_.frontend->is_native()) {
      return literal(tape, given);
    }
    const auto value = float(PyFloat_AS_DOUBLE(given));
    return tape.constant(Array::from_host(Type(Shape{}), &value));
  }

  struct Results {
    Graph::Place first;
    size_t parts;
    nb::object hook;
    Views::Id view;
  };

  Results record(Graph& graph) const {
    const Timed timed(Timed::recording);
    List<Ref> operands;
    if constexpr (count == std::dynamic_extent) operands.resize(arguments_.size());
    const bool swapped = operation_.swapped && arguments_.size() >= 2;
    Graph::Use use(graph);
#pragma GCC unroll 3
    for (size_t at = 0, end = arguments_.size(); at < end; ++at) {
      const bool after_floats = at > 0 && operands[0].type->dtype == DType::float32;
      operands[at] = operand(graph, at, swapped && at < 2 ? 1 - at : at, after_floats);
    }
    if (swapped) std::swap(operands[0], operands[1]);
    const auto first = NodeId(graph.tape().size());
    const Tape::Recorded recorded =
        graph.tape().record(operation_.primitive, attributes_, std::span<Ref, count>(operands));
    const bool notes_views = recorded.is_view || has_view_;
    return {graph.add_handle(recorded.first, recorded.parts), recorded.parts, graph.after_recording,
            notes_views ? note_views(graph, recorded.is_view, first, swapped) : 0};
  }

  // Gives the result's view. The operation has recorded the nodes from `first` on.
  [[gnu::noinline]] Views::Id note_views(Graph& graph, bool is_view, NodeId first,
                                         bool swapped) const {
    if (!graph.tape().with_gradients && !graph.is_trace) return 0;
    if (is_view) return graph.views.add(handles_[0] ? handles_[0]->view() : 0);
    for (uint32_t at = 0; at < arguments_.size(); ++at) {
      if (!handles_[at] || !handles_[at]->view()) continue;
      graph.views.note({handles_[at]->view(),
                        swapped && at < 2 ? 1 - at : at,
                        graph.find(*handles_[at]->in_graph()),
                        {first, NodeId(graph.tape().size())}});
    }
    return 0;
  }

  // One tensor, or a tuple of them, from target_for(place).
  nb::object results(const Results& recorded, auto target_for) const {
    PyTypeObject* type = tensor_class(operation_);
    if (recorded.parts == 1) return Handle::make(type, target_for(recorded.first));
    nb::object tuple = checked(PyTuple_New(Py_ssize_t(recorded.parts)));
    Graph::Place place = recorded.first;
    for (size_t part = 0; part < recorded.parts; ++part) {
      PyTuple_SET_ITEM(tuple.ptr(), part, Handle::make(type, target_for(place)).release().ptr());
      place.ref.offset += uint32_t(place.ref.type->size);
    }
    return tuple;
  }

  nb::object record_in(const nb::object& owner, Graph& graph) const {
    const Results recorded = record(graph);
    nb::object made = results(recorded, [&](Graph::Place place) {
      return Handle::InGraph{place, owner, &graph, recorded.view};
    });
    if (recorded.hook) call_python_with(recorded.hook, made);
    return made;
  }

  [[gnu::noinline]] nb::object run_at_once() const {
    const ScratchGraph scratch;
    Graph& graph = *scratch.graph;
    const Results recorded = record(graph);
    const Signature* signature = graph.tape()[recorded.first.ref.node].signature;
    const bool differentiable =
        signature ? signature->differentiable : recorded.first.ref.type->dtype == DType::float32;
    std::vector<PyObject*> operands;
    const auto has_weights = [](const Handle* handle) {
      return handle &&
             (handle->history() || std::holds_alternative<Handle::Parameter>(handle->target));
    };
    if (differentiable && std::ranges::any_of(handles_, has_weights)) {
      operands.assign(arguments_.begin(), arguments_.end());
      if (operation_.swapped && operands.size() >= 2) std::swap(operands[0], operands[1]);
    }
    const uint64_t number = differentiable ? ++operations_outside_graphs : 0;
    for (const Tape::Source& source : graph.tape().sources()) {
      uint64_t never = 0;
      if (!source.weights) source.array->first_used_outside.compare_exchange_strong(never, number);
    }
    size_t part = 0;
    return results(recorded, [&](Graph::Place place) {
      Handle::Constant value(graph.take(place));
      if (value->type.dtype == DType::float32) value->made_outside = number;
      if (!operands.empty()) {
        value.history = History::of(operation_.primitive, attributes_, operands, part++,
                                    graph.tape().snapshot()->steps());
      }
      return value;
    });
  }

  const Operation& operation_;
  std::span<PyObject* const, count> arguments_;
  std::span<const int64_t> attributes_;
  List<const Handle*> handles_;  // Null for a number.
  Views::Id has_view_ = 0;
};

// Null unless the arguments are operands as they are.
nb::object record_operands(const Operation& operation, std::span<PyObject* const> arguments,
                           std::span<const int64_t> attributes, size_t first_number = 1) {
  if (!operation.numbers) first_number = SIZE_MAX;
  const auto run = [&](auto listed) {
    return Call(operation, listed, attributes).run(first_number);
  };
  if (arguments.size() == 1) return run(arguments.first<1>());
  if (arguments.size() == 2) return run(arguments.first<2>());
  return arguments.size() == 3 ? run(arguments.first<3>()) : run(arguments);
}

bool is_operand(const Operation& operation, PyObject* argument, bool may_be_number) {
  return is_tensor(operation, argument) || (may_be_number && is_number(argument));
}

[[gnu::noinline]] nb::object record_coerced(const Operation& operation,
                                            std::span<PyObject* const> arguments,
                                            std::span<const int64_t> attributes) {
  std::vector<nb::object> kept;
  std::vector<PyObject*> coerced(arguments.begin(), arguments.end());
  for (size_t at = 0; at < coerced.size(); ++at) {
    if (is_operand(operation, coerced[at], operation.numbers && at > 0)) continue;
    const nb::str name(operation.name.c_str());
    kept.push_back(call_python_with(operation.frontend->coerce, name, nb::handle(coerced[at])));
    coerced[at] = kept.back().ptr();
    if (!is_operand(operation, coerced[at], operation.numbers)) {
      fail(Fault::type, "expected a tensor, got ", Py_TYPE(arguments[at])->tp_name);
    }
  }
  return record_operands(operation, coerced, attributes, 0);
}

}  // namespace

void drop_scratch_graph() { std::unique_ptr<Graph>(ScratchGraph::spare.exchange(nullptr)).reset(); }

Ref record_number(Tape& tape, PyObject* number) { return literal(tape, number); }

nb::object Frontend::existing_graph() const {
  nb::object graph = this_threads(current_graph_variable());
  return graph || !own_graph ? graph : this_threads(own_graph);
}

nb::object Frontend::current_graph() const {
  nb::object graph = existing_graph();
  return graph || !own_graph ? graph : call_python_with(start_graph);
}

nb::object Operation::record(std::span<PyObject* const> arguments,
                             std::span<const int64_t> given) const try {
  if (!frontend->tensor_class)
    fail(Fault::state, "expected a frontend that has a class of tensors");
  if (nb::object result = record_operands(*this, arguments, given)) return result;
  return record_coerced(*this, arguments, given);
} catch (const Error& error) {
  throw error.in(name);
}

nb::object Operation::try_record(std::span<PyObject* const> arguments) const {
  try {
    return record_operands(*this, arguments, attributes);
  } catch (const Error&) {
    return {};
  }
}

nb::handle current_graph_variable() {
  static const nb::handle variable = checked(PyContextVar_New("plait.graph", Py_None)).release();
  return variable;
}

}  // namespace plait

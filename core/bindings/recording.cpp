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

[[gnu::always_inline]] inline const Handle* as_tensor(const Operation& operation,
                                                      PyObject* object) {
  PyTypeObject *type = Py_TYPE(object), *wanted = tensor_class(operation);
  while (type != wanted) {
    if (!(type = type->tp_base)) return nullptr;
  }
  return reinterpret_cast<const Handle*>(object);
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

// A call of an operation, whose arguments are all tensors or numbers, and in the operands' order.
struct Call {
  const Handle* tensor(size_t slot) const { return as_tensor(operation, arguments[slot]); }

  const Operation& operation;
  std::span<PyObject* const> arguments;
  std::span<const int64_t> attributes;
  Site site;
};

[[gnu::noinline]] Ref number_operand(const Call& call, Graph& graph, size_t slot) {
  Tape& tape = graph.tape();
  PyObject* given = call.arguments[slot];
  // The tape would convert the 1 of `1 - x` too, but by its slow path and into a second node.
  if (PyLong_CheckExact(given)) {
    const Handle* first = call.tensor(call.operation.swapped && call.arguments.size() > 1);
    const bool as_float = call.operation.primitive->operand_dtype(
                              slot, DType::int64, DType::float32) == DType::float32 &&
                          first && first->type_but_lengths().dtype == DType::float32;
    return as_float ? tape.literal(float(as_int64(given))) : tape.literal(as_int64(given));
  }
  // One of NumPy's floats is a constant, as its arrays are, since it may have come from a tensor.
  if (PyFloat_CheckExact(given) || PyLong_Check(given) ||
      !(tape.with_gradients || graph.is_trace) || !call.operation.frontend->is_native()) {
    return literal(tape, given);
  }
  const auto value = float(PyFloat_AS_DOUBLE(given));
  return tape.constant(Array::from_host(Type(Shape{}), &value));
}

// `tensor` is the call's at that slot.
[[gnu::always_inline]] inline Tape::Input operand(const Call& call, Graph& graph, size_t slot,
                                                  const Handle* tensor) {
  if (!tensor) return graph.tape().input(number_operand(call, graph, slot));
  const bool by_rows = slot == 0 && std::holds_alternative<Handle::Parameter>(tensor->target) &&
                       call.operation.primitive->reads_rows(call.attributes);
  return tensor->input_in(graph, by_rows);
}

struct Results {
  Graph::Place first;
  size_t parts;
  nb::object hook;
  Views::Id view;
};

// Gives the result's view. The operation has recorded the nodes from `first` on.
Views::Id note_views(const Call& call, Graph& graph, bool is_view, NodeId first) {
  if (!graph.tape().with_gradients && !graph.is_trace) return 0;
  if (is_view) return graph.views.add(call.tensor(0) ? call.tensor(0)->view() : 0);
  for (uint32_t slot = 0; slot < call.arguments.size(); ++slot) {
    const Handle* tensor = call.tensor(slot);
    if (!tensor || !tensor->view()) continue;
    graph.views.note({tensor->view(),
                      slot,
                      graph.find(*tensor->in_graph()),
                      {first, NodeId(graph.tape().size())}});
  }
  return 0;
}

// It needs a Use.
Results record_operands_on(Graph& graph, const Call& call, Ref* operands) {
  const auto first = NodeId(graph.tape().size());
  const Tape::Recorded recorded = graph.tape().record(call.operation.primitive, call.attributes,
                                                      {operands, call.arguments.size()}, call.site);
  return {graph.add_handle(recorded.first, recorded.parts), recorded.parts, graph.after_recording,
          note_views(call, graph, recorded.is_view, first)};
}

Results record_on(Graph& graph, const Call& call) {
  const Timed timed(Timed::recording);
  const Graph::Use use(graph);
  const LocalBuffer<Ref> operands(call.arguments.size());
  for (size_t slot = 0; slot < call.arguments.size(); ++slot) {
    operands[slot] = operand(call, graph, slot, call.tensor(slot)).ref();
  }
  return record_operands_on(graph, call, operands.data());
}

// One tensor, or a tuple of them, from target_for(place).
nb::object tensors_of(const Call& call, const Results& results, auto target_for) {
  PyTypeObject* type = tensor_class(call.operation);
  if (results.parts == 1) return Handle::make(type, target_for(results.first));
  nb::object tuple = checked(PyTuple_New(Py_ssize_t(results.parts)));
  Graph::Place place = results.first;
  for (size_t part = 0; part < results.parts; ++part) {
    PyTuple_SET_ITEM(tuple.ptr(), part, Handle::make(type, target_for(place)).release().ptr());
    place.ref.offset += uint32_t(place.ref.type->size);
  }
  return tuple;
}

PyObject* tensors_in(nb::handle owner, Graph& graph, const Call& call, const Results& results) {
  nb::object made = tensors_of(call, results, [&](Graph::Place place) {
    return Handle::InGraph{place, nb::borrow(owner), &graph, results.view};
  });
  if (results.hook) call_python_with(results.hook, made);
  return made.release().ptr();
}

[[gnu::noinline]] PyObject* run_at_once(const Call& call) {
  const ScratchGraph scratch;
  Graph& graph = *scratch.graph;
  const Results results = record_on(graph, call);
  const Signature* signature = graph.tape()[results.first.ref.node].signature;
  const bool differentiable =
      signature ? signature->differentiable : results.first.ref.type->dtype == DType::float32;
  const bool has_history =
      differentiable && std::ranges::any_of(call.arguments, [&](auto* given) {
        const Handle* tensor = as_tensor(call.operation, given);
        return tensor &&
               (tensor->history() || std::holds_alternative<Handle::Parameter>(tensor->target));
      });
  const uint64_t number = differentiable ? ++operations_outside_graphs : 0;
  for (const Tape::Source& source : graph.tape().sources()) {
    uint64_t never = 0;
    if (!source.weights) source.array->first_used_outside.compare_exchange_strong(never, number);
  }
  size_t part = 0;
  const auto constant_for = [&](Graph::Place place) {
    Handle::Constant value(graph.take(place));
    if (value->type.dtype == DType::float32) value->made_outside = number;
    if (has_history) {
      value.history = History::of(call.operation.primitive, call.attributes, call.arguments, part++,
                                  graph.tape().snapshot()->steps());
    }
    return value;
  };
  return tensors_of(call, results, constant_for).release().ptr();
}

// For a call that is timed, or may run Python code: a hook, or the recording of a constant's
// history.
[[gnu::noinline]] PyObject* record_in_full(nb::handle owner, Graph& graph, const Call& call) {
  return tensors_in(owner, graph, call, record_on(graph, call));
}

// For a call that is new to the tape, or does more than add a node with one result.
[[gnu::noinline]] PyObject* record_unusual(nb::handle owner, Graph& graph, const Call& call,
                                           Ref* operands) {
  return tensors_in(owner, graph, call, record_operands_on(graph, call, operands));
}

// Room for an entry for each argument. With a fixed count, they can stay in registers.
template <class T, size_t count>
struct ForEachArgument : std::array<T, count> {
  explicit ForEachArgument(size_t) {}
};
template <class T>
struct ForEachArgument<T, std::dynamic_extent> : LocalBuffer<T> {
  using LocalBuffer<T>::LocalBuffer;
};

// Null unless each argument is a tensor, or a number other than at a slot whose bit is set in
// `no_numbers`.
template <size_t fixed_count>
[[gnu::always_inline]] inline PyObject* record_call(const Call& call, uint64_t no_numbers) {
  const size_t count = fixed_count == std::dynamic_extent ? call.arguments.size() : fixed_count;
  ForEachArgument<const Handle*, fixed_count> tensors(count);
  const Handle::InGraph *place = nullptr, *stranger = nullptr;
  bool may_run_python = false, has_view = false;
#pragma GCC unroll 3
  for (size_t slot = 0; slot < count; ++slot) {
    const Handle* tensor = tensors[slot] = call.tensor(slot);
    if (!tensor) {
      if (no_numbers >> std::min<size_t>(slot, 63) & 1 || !is_number(call.arguments[slot]))
        return nullptr;
    } else if (const Handle::InGraph* own = tensor->in_graph()) [[likely]] {
      if (place && place->graph != own->graph) stranger = own;
      if (!place) place = own;
      has_view |= own->view != 0;
    } else {
      may_run_python |= tensor->history() != nullptr;
    }
  }
  if (stranger) refuse_mixing(*place->graph, *stranger->graph);
  const nb::object current = place ? nb::object() : call.operation.frontend->current_graph();
  if (!place && !current) return run_at_once(call);
  const nb::handle owner = place ? place->owner : current;
  Graph& graph = place ? *place->graph : nb::cast<Graph&>(owner);
  if (may_run_python || count == 0) return record_in_full(owner, graph, call);
  {
    const Graph::BriefUse use(graph);
    if (!graph.after_recording && !tracing.load(std::memory_order_relaxed)) [[likely]] {
      Tape& tape = graph.tape();
      ForEachArgument<Tape::Input, fixed_count> inputs(count);
#pragma GCC unroll 3
      for (size_t slot = 0; slot < count; ++slot) {
        inputs[slot].set(operand(call, graph, slot, tensors[slot]));
      }
      const auto input_at = [&](size_t slot)
                                __attribute__((always_inline)) { return inputs[slot]; };
      const Signature* known = tape.recall(call.site, count, input_at);
      if (!known || known->parts > 1) [[unlikely]] {
        ForEachArgument<Ref, fixed_count> operands(count);
#pragma GCC unroll 3
        for (size_t slot = 0; slot < count; ++slot) operands[slot] = inputs[slot].ref();
        return record_unusual(owner, graph, call, operands.data());
      }
      const Tape::Input result = tape.add_node(*known, count, input_at);
      if (has_view) [[unlikely]]
        note_views(call, graph, false, result.ref().node);
      return Handle::make(tensor_class(call.operation), owner, graph, result);
    }
  }
  return record_in_full(owner, graph, call);
}

template <size_t fixed_count>
[[gnu::noinline]] PyObject* record_few(const Operation& operation,
                                       std::span<PyObject* const> arguments) {
  return record_call<fixed_count>({operation, arguments, operation.attributes, operation.site},
                                  operation.numbers ? 1 << operation.swapped : UINT64_MAX);
}

// Null unless the arguments are operands as they are. Only after coercion may the first be a
// number.
[[gnu::noinline]] PyObject* record_any(const Operation& operation,
                                       std::span<PyObject* const> arguments,
                                       std::span<const int64_t> attributes, bool coerced) {
  const bool swapped = operation.swapped && arguments.size() >= 2;
  const LocalBuffer<PyObject*> ordered(swapped ? arguments.size() : 0);
  if (swapped) {
    std::ranges::copy(arguments, ordered.data());
    std::swap(ordered[0], ordered[1]);
    arguments = {ordered.data(), arguments.size()};
  }
  const Site site = std::ranges::equal(attributes, operation.attributes) ? operation.site : Site();
  const uint64_t no_numbers = !operation.numbers ? UINT64_MAX : coerced ? 0 : 1 << swapped;
  return record_call<std::dynamic_extent>({operation, arguments, attributes, site}, no_numbers);
}

// The same for a call with the operation's own attributes.
[[gnu::always_inline]] inline PyObject* record_plain(const Operation& operation,
                                                     std::span<PyObject* const> arguments) {
  if (!operation.swapped) {
    if (arguments.size() == 1) return record_few<1>(operation, arguments);
    if (arguments.size() == 2) return record_few<2>(operation, arguments);
    if (arguments.size() == 3) return record_few<3>(operation, arguments);
  } else if (arguments.size() == 2) {
    return record_few<2>(operation, std::array{arguments[1], arguments[0]});
  }
  return record_any(operation, arguments, operation.attributes, false);
}

bool is_operand(const Operation& operation, PyObject* argument, bool may_be_number) {
  return as_tensor(operation, argument) || (may_be_number && is_number(argument));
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
  return nb::steal(record_any(operation, coerced, attributes, true));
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
  PyObject* result = given.data() == attributes.data() ? record_plain(*this, arguments)
                                                       : record_any(*this, arguments, given, false);
  return result ? nb::steal(result) : record_coerced(*this, arguments, given);
} catch (const Error& error) {
  throw error.in(name);
}

PyObject* Operation::try_record(std::span<PyObject* const> arguments) const {
  return record_plain(*this, arguments);
}

nb::handle current_graph_variable() {
  static const nb::handle variable = checked(PyContextVar_New("plait.graph", Py_None)).release();
  return variable;
}

}  // namespace plait

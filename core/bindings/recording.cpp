#include "bindings/recording.h"

#include "base/error.h"
#include "graph/trace.h"

namespace plait {
namespace {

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

Ref literal(Tape& tape, PyObject* number) {
  if (!PyLong_Check(number)) return tape.literal(float(PyFloat_AS_DOUBLE(number)));
  if (PyBool_Check(number)) return tape.literal(number == Py_True);
  int overflow = 0;
  const auto value = int64_t(PyLong_AsLongLongAndOverflow(number, &overflow));
  if (overflow) fail(Fault::index, "expected an integer that fits int64, got a larger one");
  return tape.literal(value);
}

// A call whose arguments are all tensors or numbers.
class Call {
 public:
  Call(const Operation& operation, std::span<PyObject* const> arguments,
       std::span<const int64_t> attributes)
      : operation_(operation), arguments_(arguments), attributes_(attributes) {}

  [[gnu::flatten]] nb::object run() const {
    if (const Handle::InGraph* place = operands_graph())
      return record_in(place->owner, *place->graph);
    const nb::object owner = operation_.frontend->current_graph();
    return owner ? record_in(owner, nb::cast<Graph&>(owner)) : run_at_once();
  }

 private:
  const Handle* handle_in(PyObject* argument) const {
    return is_tensor(operation_, argument) ? reinterpret_cast<const Handle*>(argument) : nullptr;
  }

  const Handle::InGraph* operands_graph() const {
    const Handle::InGraph* first = nullptr;
    for (PyObject* argument : arguments_) {
      const Handle* handle = handle_in(argument);
      const Handle::InGraph* place = handle ? handle->in_graph() : nullptr;
      if (!place) continue;
      if (first && first->graph != place->graph) {
        // A closed graph has a more telling complaint.
        for (const auto* either : {first, place}) Graph::Use use(*either->graph);
        const std::string& advice = first->graph->advice_on_mixing;
        fail(Fault::state, "expected tensors of one graph, got tensors of two; ",
             advice.empty() ? "plait.tensor(x) makes a constant that any graph can use" : advice);
      }
      first = place;
    }
    return first;
  }

  Ref operand(Graph& graph, PyObject* argument, size_t slot) const {
    const Handle* handle = handle_in(argument);
    if (!handle) return literal(graph.tape(), argument);
    const bool is_parameter = std::holds_alternative<Handle::Parameter>(handle->target);
    return handle->operand_in(
        graph, is_parameter && slot == 0 && operation_.primitive->reads_rows(attributes_));
  }

  struct Results {
    Graph::Place first;
    size_t parts;
    nb::object hook;
  };

  Results record(Graph& graph) const {
    const Timed timed(Timed::recording);
    const size_t count = arguments_.size();
    std::array<Ref, 4> few;
    std::vector<Ref> many(count > few.size() ? count : 0);
    const std::span<Ref> operands(count > few.size() ? many.data() : few.data(), count);
    Graph::Use use(graph);
    for (size_t at = 0; at < count; ++at) {
      const size_t slot = operation_.swapped && count >= 2 && at < 2 ? 1 - at : at;
      operands[slot] = operand(graph, arguments_[at], slot);
    }
    const Tape::Recorded recorded =
        graph.tape().record(operation_.primitive, attributes_, operands);
    for (size_t part = 1; part < recorded.parts; ++part) graph.add_handle(recorded.first);
    return {graph.add_handle(recorded.first), recorded.parts, graph.after_recording};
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
    nb::object made = results(
        recorded, [&](Graph::Place place) { return Handle::InGraph{place, owner, &graph}; });
    if (recorded.hook) call_python_with(recorded.hook, made);
    return made;
  }

  [[gnu::noinline]] nb::object run_at_once() const {
    Graph graph(default_pool(), false, true, false);
    return results(record(graph), [&](Graph::Place place) {
      std::shared_ptr<Array> value = graph.read(place, false);
      value->from_parameters = would_have_gradient(graph.tape(), place.ref);
      return value;
    });
  }

  // Whether a gradient could have reached a parameter through `result`, had there been a graph.
  static bool would_have_gradient(const Tape& tape, Ref result) {
    const Signature* signature = tape[result.node].signature;
    if (signature && !signature->differentiable) return false;
    return std::ranges::any_of(tape.sources(), [](const Tape::Source& source) {
      return source.weights ? source.weights->requires_grad.load() : source.array->from_parameters;
    });
  }

  const Operation& operation_;
  std::span<PyObject* const> arguments_;
  std::span<const int64_t> attributes_;
};

[[gnu::always_inline]] inline bool is_operand(const Operation& operation, PyObject* argument,
                                              bool may_be_number) {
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
  return Call(operation, coerced, attributes).run();
}

}  // namespace

nb::object Frontend::existing_graph() const {
  nb::object graph = this_threads(current_graph_variable());
  return graph || !own_graph ? graph : this_threads(own_graph);
}

nb::object Frontend::current_graph() const {
  nb::object graph = existing_graph();
  return graph || !own_graph ? graph : call_python_with(start_graph);
}

nb::object Operation::record(std::span<PyObject* const> arguments,
                             std::span<const int64_t> given) const {
  try {
    if (!frontend->tensor_class)
      fail(Fault::state, "expected a frontend that has a class of tensors");
    for (size_t at = 0; at < arguments.size(); ++at) {
      if (is_operand(*this, arguments[at], numbers && at > 0)) continue;
      return otherwise ? call_python(otherwise, arguments)
                       : record_coerced(*this, arguments, given);
    }
    return Call(*this, arguments, given).run();
  } catch (const Error& error) {
    if (!otherwise || error.fault != Fault::type) throw error.in(name);
  }
  // The operands have dtypes that only Python handles, as when a mask is the index.
  return call_python(otherwise, arguments);
}

nb::object Operation::try_record(std::span<PyObject* const> arguments) const {
  for (size_t at = 0; at < arguments.size(); ++at) {
    if (!is_operand(*this, arguments[at], numbers && at > 0)) return {};
  }
  try {
    return Call(*this, arguments, attributes).run();
  } catch (const Error&) {
    return {};
  }
}

nb::handle current_graph_variable() {
  static const nb::handle variable = checked(PyContextVar_New("plait.graph", Py_None)).release();
  return variable;
}

}  // namespace plait

// Records an LSTM over a whole sequence, for both frontends.
#include "bindings/lstm.h"

#include "base/error.h"
#include "bindings/recording.h"
#include "graph/trace.h"
#include "ops/registry.h"

namespace plait {
namespace {

struct Kind {
  const std::shared_ptr<const Primitive>& primitive;
  std::vector<int64_t> attributes;
  Site site = Site::make();
};

struct Kinds {
  const Kind affine{find_primitive("affine"), {0}};
  const Kind column_affine{find_primitive("column_affine"), {0}};
  const Kind cell{find_primitive("lstm_cell")}, steps{find_primitive("lstm_steps")};
};

struct Tensor {
  Tape::Input input;
  Views::Id view = 0;
};

class Recorder {
 public:
  Recorder(const Frontend& frontend, nb::handle owner, Graph& graph)
      : class_(reinterpret_cast<PyTypeObject*>(frontend.tensor_class.ptr())),
        owner_(owner),
        graph_(graph),
        tape_(graph.tape()) {}

  [[gnu::always_inline]] Tensor read(nb::handle object) const {
    if (PyObject_TypeCheck(object.ptr(), class_)) {
      const Handle& handle = *reinterpret_cast<const Handle*>(object.ptr());
      if (!handle.in_graph() || handle.in_graph()->graph == &graph_) {
        return {handle.input_in(graph_, false), handle.view()};
      }
    }
    fail(Fault::type, "expected a tensor of this graph");
  }
  Tensor number(float value) const { return {tape_.input(tape_.literal(value))}; }

  // Gives the first result.
  [[gnu::always_inline]] Tensor record(const Kind& kind, std::span<const Tensor> operands) const {
    const auto first = NodeId(tape_.size());
    const auto input_at = [&](size_t slot) { return operands[slot].input; };
    const Signature* known = tape_.recall(kind.site, operands.size(), input_at);
    const Tensor result{known ? tape_.add_node(*known, operands.size(), input_at)
                              : record_anew(kind, operands)};
    for (uint32_t slot = 0; slot < operands.size(); ++slot) {
      if (const auto& [input, view] = operands[slot]; view) {
        graph_.views.note({view, slot, input.ref(), {first, NodeId(tape_.size())}});
      }
    }
    return result;
  }
  Tensor next_result(const Tensor& result) const {
    Ref next = result.input.ref();
    next.offset += uint32_t(next.type->size);
    return {tape_.input(next)};
  }
  PyObject* wrap(const Tensor& tensor) const {
    return Handle::make(class_, owner_, graph_, tensor.input);
  }

 private:
  [[gnu::noinline]] Tape::Input record_anew(const Kind& kind,
                                            std::span<const Tensor> operands) const {
    const LocalBuffer<Ref> refs(operands.size());
    for (size_t slot = 0; slot < operands.size(); ++slot) refs[slot] = operands[slot].input.ref();
    return tape_.input(
        tape_.record(kind.primitive, kind.attributes, {refs.data(), operands.size()}, kind.site)
            .first);
  }

  PyTypeObject* class_;
  nb::handle owner_;
  Graph& graph_;
  Tape& tape_;
};

// Whether the inputs have one type, and the state needs no broadcasting to them.
bool suits_one_node(const nb::tuple& xs, nb::handle state, size_t gates_in_a_row) {
  // A large step gains nothing from sharing a node, and many would need one huge buffer.
  constexpr size_t most_gates = 1 << 13;
  const auto type_of = [](nb::handle object) {
    const Handle* handle = Handle::or_null(object);
    return handle ? &handle->type() : nullptr;
  };
  const Type* input = xs.size() > 0 ? type_of(xs[0]) : nullptr;
  if (!input || input->size == 0 || input->shape.rank() == 0) return false;
  const size_t gates = input->size / input->shape.back() * gates_in_a_row;
  for (nb::handle x : xs) {
    const Type* own = type_of(x);
    if (own != input && !(own && own->shape == input->shape)) return false;
  }
  const auto fits = [&](nb::handle part) {
    return type_of(part) && 4 * type_of(part)->size == gates;
  };
  return gates <= most_gates &&
         (state.is_none() || (PyTuple_CheckExact(state.ptr()) && nb::len(state) == 2 &&
                              fits(state[0]) && fits(state[1])));
}

// Each input's product is a node of its own, so that a recurring word's is computed only once. So
// is a first step from zeros. Gives (each step's output, the last cell). Gives None for anything
// unusual or wrong, which is left to a loop over the steps.
nb::object lstm_states(const Frontend& frontend, nb::handle input_weight, nb::handle state_weight,
                       nb::handle bias, float forget_bias, nb::list inputs, nb::handle state) try {
  const Kinds& kinds = immortal<Kinds>();
  const nb::tuple xs(inputs);
  if (!suits_one_node(xs, state, Handle::of(bias).type().size)) return nb::none();
  const Handle::InGraph* place = Handle::of(xs[0]).in_graph();
  const nb::object owner = place ? place->owner : frontend.existing_graph();
  if (!owner) return nb::none();
  Graph& graph = place ? *place->graph : nb::cast<Graph&>(owner);
  const Timed timed(Timed::recording);
  const nb::object outputs = checked(PyList_New(Py_ssize_t(xs.size())));
  nb::object last_cell;
  {
    const Graph::Use use(graph);
    if (graph.after_recording) return nb::none();
    const Recorder recorder(frontend, owner, graph);
    const size_t x_slot = !frontend.is_native();  // DyNet's matrix comes first.
    Tensor factors[3];
    factors[1 - x_slot] = recorder.read(input_weight), factors[2] = recorder.read(bias);
    const auto gates_at = [&](size_t at) __attribute__((always_inline)) {
      factors[x_slot] = recorder.read(PyTuple_GET_ITEM(xs.ptr(), at));
      return recorder.record(x_slot ? kinds.column_affine : kinds.affine, factors);
    };
    Tensor operands[4 + Node::most_parts - 1];
    Tensor &added = operands[1] = recorder.number(forget_bias), &h = operands[2], &c = operands[3];
    size_t at = 0;
    if (!state.is_none()) {
      h = recorder.read(state[0]), c = recorder.read(state[1]);
    } else {
      h = recorder.record(kinds.cell, {{gates_at(0), added, recorder.number(0)}});
      c = recorder.next_result(h);
      PyList_SET_ITEM(outputs.ptr(), at++, recorder.wrap(h));
    }
    // Often only the last output is kept, which should not keep all the others from being freed.
    const size_t held_back = !graph.tape().with_gradients && !graph.is_trace;
    while (at < xs.size()) {
      const size_t count = std::clamp<size_t>(xs.size() - at - held_back, 1, Node::most_parts - 1);
      operands[0] = recorder.read(state_weight);
      for (size_t step = 0; step < count; ++step) operands[4 + step] = gates_at(at + step);
      c = recorder.record(kinds.steps, {operands, 4 + count});
      for (const size_t end = at + count; at < end; c = recorder.next_result(h)) {
        PyList_SET_ITEM(outputs.ptr(), at++, recorder.wrap(h = c));
      }
    }
    last_cell = nb::steal(recorder.wrap(c));
  }
  return nb::make_tuple(outputs, last_cell);
} catch (const Error&) {
  return nb::none();
}

}  // namespace

void bind_lstm(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("lstm_states", lstm_states, nb::arg(), any, any, any, nb::arg(), nb::arg(), any);
}

}  // namespace plait

#include "bindings/handle.h"

#include <nanobind/stl/string.h>

#include <forward_list>

#include "base/error.h"
#include "bindings/arrays.h"
#include "bindings/compile/compiled.h"

namespace plait {
namespace {

PyTypeObject* handle_type = nullptr;
constexpr unsigned class_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE;

Handle& self_of(PyObject* self) { return *reinterpret_cast<Handle*>(self); }

PyObject* refuse_construction(PyTypeObject* type, PyObject*, PyObject*) {
  return PyErr_Format(PyExc_TypeError, "%s objects come from operations, or from plait.tensor",
                      type->tp_name);
}

template <auto function>
PyObject* getter(PyObject* self, void*) {
  return guarded([=]() -> nb::object { return function(self_of(self)); });
}

template <auto function>
PyObject* method(PyObject* self, PyObject*) {
  return getter<function>(self, nullptr);
}

nb::object shape(const Handle& handle) { return shape_tuple(handle.type().shape); }
nb::object size(const Handle& handle) { return nb::int_(handle.type().size); }
nb::object rank(const Handle& handle) { return nb::int_(handle.type_but_lengths().shape.rank()); }
nb::object dtype(const Handle& handle) { return nb::int_(int(handle.type_but_lengths().dtype)); }
nb::object device(const Handle& handle) { return nb::int_(handle.device().number); }

nb::object is_parameter(const Handle& handle) {
  return nb::bool_(std::holds_alternative<Handle::Parameter>(handle.target));
}

nb::object graph(const Handle& handle) {
  return handle.in_graph() ? handle.in_graph()->owner : nb::none();
}

nb::object graph_serial(const Handle& handle) {
  return nb::int_(handle.in_graph() ? handle.in_graph()->graph->serial : 0);
}

nb::object place(const Handle& handle) {
  const auto* found = handle.in_graph();
  return found ? nb::object(nb::make_tuple(found->ref.node, found->ref.offset)) : nb::none();
}

// Unlike an address, it never passes to a later tensor. A place holds only within its graph.
nb::object identity(const Handle& handle) {
  if (handle.in_graph()) return nb::make_tuple(place(handle), shape(handle));
  const auto* weights = std::get_if<Handle::Parameter>(&handle.target);
  return nb::int_(weights ? -int64_t((*weights)->id) : handle.constant().serial);
}

nb::object needs_gradient(const Handle& handle) {
  if (const History* history = handle.history()) return nb::bool_(history->trains());
  if (const auto* weights = std::get_if<Handle::Parameter>(&handle.target)) {
    return nb::bool_((*weights)->requires_grad);
  }
  const Handle::InGraph* found = handle.in_graph();
  if (!found) return nb::bool_(false);
  const Graph::Use use(*found->graph);
  return nb::bool_(found->graph->tape()[found->graph->find(*found).node].needs_gradient);
}

nb::object read_array(const Handle& handle) { return to_numpy(handle.value(), handle.in_graph()); }

nb::object item(const Handle& handle) {
  if (handle.type().size != 1) {
    fail(Fault::value, "[item] expected one element, got shape ", handle.type().shape);
  }
  nb::object number;
  with_dtype(handle.type().dtype, [&]<class T>(T value) {
    handle.read_into(&value);
    number = nb::cast(value);
  });
  return number;
}

PyGetSetDef attributes[] = {{"_shape", getter<shape>},
                            {"_size", getter<size>},
                            {"_rank", getter<rank>},
                            {"_dtype", getter<dtype>},
                            {"_device", getter<device>},
                            {"_graph", getter<graph>},
                            {"_graph_serial", getter<graph_serial>},
                            {"_place", getter<place>},
                            {"_identity", getter<identity>},
                            {"_is_parameter", getter<is_parameter>},
                            {"_needs_gradient", getter<needs_gradient>},
                            {}};

PyMethodDef methods[] = {
    {"_read", method<read_array>, METH_NOARGS}, {"_item", method<item>, METH_NOARGS}, {}};

}  // namespace

Handle& Handle::of(nb::handle object) {
  if (!PyObject_TypeCheck(object.ptr(), handle_type)) {
    fail(Fault::type, "expected a tensor, got ", Py_TYPE(object.ptr())->tp_name);
  }
  return self_of(object.ptr());
}

bool Handle::is_handle(nb::handle object) {
  // Every class of handles is made at run time.
  return PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_HEAPTYPE) &&
         PyObject_TypeCheck(object.ptr(), handle_type);
}

PyTypeObject* Handle::checked_class(nb::handle candidate) {
  auto* type = reinterpret_cast<PyTypeObject*>(candidate.ptr());
  if (!PyType_Check(candidate.ptr()) || !PyType_IsSubtype(type, handle_type)) {
    fail(Fault::type, "expected a class of tensors");
  }
  return type;
}

Handle* Handle::allocate_afresh(PyTypeObject* type) {
  PyObject* object = is_light(type) ? PyObject_New(PyObject, type) : type->tp_alloc(type, 0);
  return &self_of(checked(object).release().ptr());
}

Ref Handle::constant_in(Graph& graph) const {
  const Constant& array = constant();
  return array.history ? array.history->operand_in(graph, array) : graph.tape().constant(array);
}

void Handle::deallocate(PyObject* self) {
  if (const auto* place = self_of(self).in_graph()) [[likely]] {
    place->graph->drop_handle(*place);
    std::destroy_at(place);
  } else {
    std::destroy_at(&self_of(self).target);
  }
  PyTypeObject* type = Py_TYPE(self);
  if (is_light(type) && spare_count < most_spare) [[likely]] {
    spare[spare_count++] = self;
  } else {
    type->tp_free(self);
  }
  Py_DECREF(type);
}

const Handle::Constant& Handle::constant() const {
  if (const auto* array = std::get_if<Constant>(&target)) return *array;
  fail(Fault::type, "expected a constant");
}

const Handle::Parameter& Handle::parameter() const {
  if (const auto* weights = std::get_if<Parameter>(&target)) return *weights;
  fail(Fault::type, "expected a parameter");
}

const Type& Handle::type() const {
  const InGraph* place = in_graph();
  if (place && place->graph->is_trace) place->graph->has_shown_lengths = true;
  return type_but_lengths();
}

const Type& Handle::type_but_lengths() const {
  if (const InGraph* place = in_graph()) return *place->ref.type;
  return std::holds_alternative<Constant>(target) ? constant()->type : parameter()->type;
}

Device& Handle::device() const {
  const auto* weights = std::get_if<Parameter>(&target);
  return weights ? (*weights)->device() : *type_but_lengths().device;
}

std::shared_ptr<Array> Handle::value() const {
  before_read(!std::holds_alternative<Constant>(target) || history());
  if (const InGraph* place = in_graph()) {
    try {
      return place->graph->read(*place);
    } catch (const Error& error) {
      throw error.in("read");
    }
  }
  return on_device(decoded(stored()), host());
}

std::shared_ptr<Array> Handle::stored() const {
  if (const auto* weights = std::get_if<Parameter>(&target)) return (*weights)->current();
  if (history() && history()->follows_parameter()) return history()->current_value();
  return constant();
}

void Handle::read_with(Graph::Conversion convert, void* to) const {
  const InGraph* place = in_graph();
  if (!place) return convert(type(), value()->data<std::byte>(), to);
  before_read(true);
  try {
    place->graph->read_with(*place, convert, to);
  } catch (const Error& error) {
    throw error.in("read");
  }
}

// Rebuilds a class, because one that a Python class statement made has the garbage collector's
// header and a slower deallocator.
nb::object lighten_class(nb::handle model) {
  Handle::checked_class(model);
  // Python 3.11 keeps pointing at the name that it is given.
  auto& names = immortal<std::forward_list<std::string>>();
  names.push_front(nb::cast<std::string>(nb::str("{0.__module__}.{0.__name__}").format(model)));
  PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(Handle::deallocate)}, {}};
  PyType_Spec spec{names.front().c_str(), sizeof(Handle), 0, class_flags, slots};
  nb::object type =
      checked(PyType_FromSpecWithBases(&spec, reinterpret_cast<PyObject*>(handle_type)));
  for (auto [name, value] : nb::cast<nb::dict>(model.attr("__dict__").attr("copy")())) {
    if (!PyObject_TypeCheck(value.ptr(), &PyGetSetDescr_Type)) nb::setattr(type, name, value);
  }
  return type;
}

void bind_handle(nb::module_& module) {
  PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(Handle::deallocate)},
                         {Py_tp_new, reinterpret_cast<void*>(refuse_construction)},
                         {Py_tp_getset, attributes},
                         {Py_tp_methods, methods},
                         {}};
  PyType_Spec spec{"plait._core.Handle", sizeof(Handle), 0, class_flags | Py_TPFLAGS_IMMUTABLETYPE,
                   slots};
  nb::object type = checked(PyType_FromSpec(&spec));
  module.attr("Handle") = type;
  handle_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());

  module.def("constant", [](nb::handle type, nb::handle array) {
    return Handle::make(Handle::checked_class(type), from_numpy(array));
  });
  module.def("cut_constant", [](nb::handle type, nb::handle array, std::string how) {
    return Handle::make(Handle::checked_class(type),
                        Handle::Constant(from_numpy(array), History::lost(std::move(how))));
  });
  module.def("integers", [](nb::handle type, nb::handle sequence) -> nb::object {
    std::shared_ptr<Array> array = from_integers(sequence);
    return array ? Handle::make(Handle::checked_class(type), std::move(array)) : nb::none();
  });
  module.def("tie", [](nb::handle tensor) {
    nb::list parameters;
    if (History* history = Handle::of(tensor).history()) {
      history->tie();
      history->list_parameters(parameters);
    }
    return parameters;
  });
  module.def("tied_view", [](nb::handle tensor) -> nb::object {
    const History* history = Handle::of(tensor).history();
    if (history && history->is_tied() && !history->follows_parameter() && history->trains()) {
      fail(Fault::type,
           "[copy] expected parameters or views of them in a module, got an attribute that was "
           "computed from them; compute it in __call__, or keep plait.tensor(x) for a constant");
    }
    return history && history->follows_parameter() ? nb::object(history->describe_view())
                                                   : nb::none();
  });
  module.def("parameter", [](nb::handle type, nb::handle array) {
    const std::shared_ptr<Array> initial = from_numpy(array);
    if (initial->type.dtype != DType::float32) fail(Fault::type, "expected float32 weights");
    return Handle::make(Handle::checked_class(type), std::make_shared<Weights>(initial));
  });
}

}  // namespace plait

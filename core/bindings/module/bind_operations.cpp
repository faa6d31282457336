// Operations as Python callables. They are called once a node, so they use CPython's own API.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <structmember.h>

#include "base/error.h"
#include "bindings/custom.h"
#include "bindings/module/bind.h"
#include "bindings/shortcut.h"
#include "ops/registry.h"

namespace plait {
namespace {

using namespace nb::literals;

struct Head {
  PyObject header;
  vectorcallfunc call;
};

struct Callable : Head {
  Operation operation;
};

PyTypeObject* callable_type = nullptr;

Operation& operation_in(PyObject* self) { return reinterpret_cast<Callable*>(self)->operation; }

int64_t attribute(const Operation& operation, PyObject* value) {
  if (!PyIndex_Check(value)) {
    fail(Fault::type, "[", operation.name, "] expected an integer, got ", Py_TYPE(value)->tp_name);
  }
  const auto number = int64_t(PyNumber_AsSsize_t(value, nullptr));
  if (number == -1 && PyErr_Occurred()) throw nb::python_error();
  return number;
}

size_t attribute_position(const Operation& operation, PyObject* name) {
  const Primitive& primitive = *operation.primitive;
  for (size_t at = 0; at < primitive.named_attribute_count(); ++at) {
    if (PyUnicode_CompareWithASCIIString(name, primitive.attribute_names[at].c_str()) == 0)
      return at;
  }
  fail(Fault::type, "[", operation.name, "] has no attribute ", PyUnicode_AsUTF8(name));
}

// operation(*operands)
PyObject* call(PyObject* self, PyObject* const* arguments, size_t count, PyObject* keywords) {
  return guarded([=] {
    const Operation& operation = operation_in(self);
    if (keywords) fail(Fault::type, "[", operation.name, "] expected no keyword arguments");
    return operation.record({arguments, size_t(PyVectorcall_NARGS(count))}, operation.attributes);
  });
}

// operation.apply(operands, *lengths, **attributes)
PyObject* apply(PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  return guarded([=] {
    const Operation& operation = operation_in(self);
    std::array<int64_t, 1 + 2 * Shape::max_rank> attributes;
    size_t attribute_count = operation.attributes.size();
    if (count < 1 || (count > 1 && !operation.primitive->takes_any_number_of_attributes())) {
      fail(Fault::type, "[", operation.name, "] expected the operands, and attributes by name");
    }
    if (attribute_count + count - 1 > attributes.size()) {
      fail(Fault::value, "[", operation.name, "] expected at most ", Shape::max_rank, " axes");
    }
    std::ranges::copy(operation.attributes, attributes.begin());
    for (Py_ssize_t at = 1; at < count; ++at) {
      attributes[attribute_count++] = attribute(operation, arguments[at]);
    }
    for (Py_ssize_t at = 0; keywords && at < PyTuple_GET_SIZE(keywords); ++at) {
      attributes[attribute_position(operation, PyTuple_GET_ITEM(keywords, at))] =
          attribute(operation, arguments[count + at]);
    }
    if (!Py_TYPE(arguments[0])->tp_iter && !PySequence_Check(arguments[0])) {
      fail(Fault::type, "[", operation.name, "] expected a list of tensors, got ",
           Py_TYPE(arguments[0])->tp_name);
    }
    const nb::object operands = PyList_CheckExact(arguments[0]) || PyTuple_CheckExact(arguments[0])
                                    ? checked(PySequence_Tuple(arguments[0]))
                                    : call_python_with(reinterpret_cast<PyObject*>(&PyTuple_Type),
                                                       nb::handle(arguments[0]));
    return operation.record(
        {&PyTuple_GET_ITEM(operands.ptr(), 0), size_t(PyTuple_GET_SIZE(operands.ptr()))},
        {attributes.data(), attribute_count});
  });
}

void destroy_callable(PyObject* self) {
  std::destroy_at(&operation_in(self));
  PyObject_Free(self);
  Py_DECREF(callable_type);
}

nb::object make_callable(Operation operation) {
  nb::object object = checked(PyType_GenericAlloc(callable_type, 0));
  reinterpret_cast<Callable*>(object.ptr())->call = call;
  std::construct_at(&operation_in(object.ptr()), std::move(operation));
  return object;
}

void add_callable_type(nb::module_& module) {
  static PyMethodDef methods[] = {
      {"apply", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(apply)),
       METH_FASTCALL | METH_KEYWORDS},
      {}};
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Head, call), READONLY}, {}};
  PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(bind_as_method)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(destroy_callable)},
                         {Py_tp_methods, methods},
                         {Py_tp_members, members},
                         {}};
  PyType_Spec spec{"plait._core.Operation", sizeof(Callable), 0, function_like_flags, slots};
  nb::object type = checked(PyType_FromSpec(&spec));
  module.attr("Operation") = type;
  callable_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

nb::object unless_none(nb::object object) { return object.is_none() ? nb::object() : object; }

nb::object or_none(nb::object object) { return object ? object : nb::none(); }

nb::object make_operation(std::shared_ptr<Frontend> frontend, const std::string& primitive,
                          const std::string& name, bool numbers, bool swapped,
                          nb::kwargs attributes) {
  Operation operation{name.empty() ? primitive : name,
                      find_primitive(primitive),
                      std::move(frontend),
                      {},
                      numbers,
                      swapped};
  operation.attributes.resize(operation.primitive->named_attribute_count());
  for (const auto [key, value] : attributes) {
    if (operation.primitive->takes_any_number_of_attributes()) {
      for (nb::handle each : value)
        operation.attributes.push_back(attribute(operation, each.ptr()));
    } else {
      operation.attributes[attribute_position(operation, key.ptr())] =
          attribute(operation, value.ptr());
    }
  }
  return make_callable(std::move(operation));
}

nb::object make_custom(std::shared_ptr<Frontend> frontend, const std::string& name,
                       const std::vector<int64_t>& shape, uint8_t dtype, nb::object rule) try {
  const Type result(Shape(shape), std::min(DType(dtype), DType::float32));
  return make_callable({name, std::make_shared<Custom>(name, result, rule), std::move(frontend)});
} catch (const Error& error) {
  throw error.in(name);
}

nb::object shortcut(nb::object target, nb::object function, size_t arity, bool takes_list,
                    const std::vector<nb::object>& picks, bool one_batch, nb::object first_class) {
  if (Py_TYPE(target.ptr()) != callable_type) {
    return make_shortcut({.function = function, .native = target, .arity = arity});
  }
  if (picks.size() > Shortcut::most_picks) {
    fail(Fault::value, "expected at most ", Shortcut::most_picks, " picks");
  }
  Shortcut made{operation_in(target.ptr()), function, {}, arity, takes_list, one_batch};
  made.first_class = unless_none(first_class);
  for (const nb::object& pick : picks) {
    const bool named = nb::isinstance<nb::str>(pick);
    made.picks.push_back({named ? 0 : nb::cast<size_t>(pick), named ? pick : nb::object()});
    if (made.picks.back().position >= arity)
      fail(Fault::value, "expected picks among the arguments");
  }
  return make_shortcut(std::move(made));
}

}  // namespace

void bind_operations(nb::module_& module) {
  bind_shortcut(module);
  module.def("shortcut", shortcut, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none());
  add_callable_type(module);
  nb::class_<Frontend>(module, "Frontend")
      .def(
          "__init__",
          [](Frontend* self, nb::object coerce, nb::object own_graph, nb::object start_graph) {
            std::construct_at(self, Frontend{{}, coerce, unless_none(own_graph), start_graph});
          },
          "coerce"_a, "own_graph"_a = nb::none(), "start_graph"_a = nb::none())
      .def_ro("tensor_class", &Frontend::tensor_class)
      .def("adopt", [](Frontend& self,
                       nb::handle model) { return self.tensor_class = lighten_class(model); })
      .def("operation", make_operation, "primitive"_a, nb::kw_only(), "name"_a = "",
           "numbers"_a = true, "swapped"_a = false, "attributes"_a)
      .def("custom", make_custom)
      .def("existing_graph", [](const Frontend& self) { return or_none(self.existing_graph()); })
      .def("current_graph", [](const Frontend& self) { return or_none(self.current_graph()); });
  module.def("primitive_names", primitive_names);
  module.attr("current_graph") = current_graph_variable();
  module.def("graph_in", [](nb::handle variable) { return or_none(this_threads(variable)); });
}

}  // namespace plait

#include "bindings/shortcut.h"

#include <structmember.h>

namespace plait {
namespace {

struct ShortcutHead {
  PyObject header;
  vectorcallfunc call;
  PyObject* attributes;
};

struct ShortcutObject : ShortcutHead {
  Shortcut shortcut;
};

PyTypeObject* shortcut_type = nullptr;

bool are_one_batch(std::span<PyObject* const> arguments) {
  const Shape* first = nullptr;
  for (PyObject* argument : arguments) {
    const Handle* handle = Handle::or_null(argument);
    const Shape* shape = handle ? &handle->type().shape : nullptr;
    if (!shape || shape->rank() == 0) return false;
    if (!first) first = shape;
    if (shape->rank() != first->rank() || (*shape)[0] != (*first)[0]) return false;
  }
  return true;
}

[[gnu::noinline]] nb::object try_picks(const Shortcut& shortcut,
                                       std::span<PyObject* const> arguments) {
  std::array<nb::object, Shortcut::most_picks> attributes;
  std::array<PyObject*, Shortcut::most_picks> operands;
  size_t count = 0;
  for (const Shortcut::Pick& pick : shortcut.picks) {
    if (pick.attribute) attributes[count] = nb::getattr(arguments[0], pick.attribute);
    operands[count] = pick.attribute ? attributes[count].ptr() : arguments[pick.position];
    if (!pick.attribute || operands[count] != Py_None) ++count;
  }
  return shortcut.operation.try_record({operands.data(), count});
}

[[gnu::always_inline]] inline nb::object try_arguments(const Shortcut& shortcut,
                                                       std::span<PyObject* const> arguments) {
  if (shortcut.one_batch && !are_one_batch(arguments)) return {};
  if (shortcut.arity != 0 && arguments.size() != shortcut.arity) return {};
  if (shortcut.first_class && !shortcut.first_class.is(nb::handle(arguments[0]).type())) return {};
  return shortcut.picks.empty() ? shortcut.operation.try_record(arguments)
                                : try_picks(shortcut, arguments);
}

// It holds the items itself, since another thread could change the list.
[[gnu::noinline]] nb::object try_list(const Shortcut& shortcut, nb::handle list) {
  static_assert(sizeof(nb::object) == sizeof(PyObject*));
  SmallVector<nb::object, 64> items;
  {
    const nb::ft_object_guard guard(list);
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(list.ptr()); ++at) {
      items.push_back(nb::borrow(PyList_GET_ITEM(list.ptr(), at)));
    }
  }
  return try_arguments(shortcut, {reinterpret_cast<PyObject**>(items.data()), items.size()});
}

nb::object try_call(const Shortcut& shortcut, std::span<PyObject* const> arguments) {
  if (shortcut.native) {
    if (arguments.size() != shortcut.arity) return {};
    nb::object result = call_python(shortcut.native, arguments);
    return result.ptr() == Py_NotImplemented ? nb::object() : result;
  }
  if (!shortcut.takes_list) return try_arguments(shortcut, arguments);
  if (arguments.size() != 1 || !PyList_CheckExact(arguments[0])) return {};
  return try_list(shortcut, arguments[0]);
}

PyObject* call_shortcut(PyObject* self, PyObject* const* given, size_t count, PyObject* keywords) {
  const Shortcut& shortcut = reinterpret_cast<ShortcutObject*>(self)->shortcut;
  const std::span arguments(given, size_t(PyVectorcall_NARGS(count)));
  return guarded([&] {
    nb::object result = keywords ? nb::object() : try_call(shortcut, arguments);
    return result ? result : call_python(shortcut.function, arguments, keywords);
  });
}

// Pickled by name, as a function is.
PyObject* reduce_shortcut(PyObject* self, PyObject*) {
  return PyObject_GetAttrString(self, "__qualname__");
}

void destroy_shortcut(PyObject* self) {
  auto* object = reinterpret_cast<ShortcutObject*>(self);
  Py_XDECREF(object->attributes);
  std::destroy_at(&object->shortcut);
  PyObject_Free(self);
  Py_DECREF(shortcut_type);
}

}  // namespace

nb::object make_shortcut(Shortcut shortcut) {
  const nb::object function = shortcut.function;
  nb::object object = checked(PyType_GenericAlloc(shortcut_type, 0));
  auto* created = reinterpret_cast<ShortcutObject*>(object.ptr());
  created->call = call_shortcut;
  std::construct_at(&created->shortcut, std::move(shortcut));
  return nb::module_::import_("functools").attr("update_wrapper")(object, function);
}

void bind_shortcut(nb::module_& module) {
  static PyMethodDef shortcut_methods[] = {{"__reduce__", reduce_shortcut, METH_NOARGS}, {}};
  static PyGetSetDef dictionary[] = {{"__dict__", PyObject_GenericGetDict}, {}};
  static PyMemberDef offsets[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(ShortcutHead, call), READONLY},
      {"__dictoffset__", T_PYSSIZET, offsetof(ShortcutHead, attributes), READONLY},
      {}};
  PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(bind_as_method)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(destroy_shortcut)},
                         {Py_tp_methods, shortcut_methods},
                         {Py_tp_getset, dictionary},
                         {Py_tp_members, offsets},
                         {}};
  PyType_Spec spec{"plait._core.Shortcut", sizeof(ShortcutObject), 0, function_like_flags, slots};
  nb::object type = checked(PyType_FromSpec(&spec));
  module.attr("Shortcut") = type;
  shortcut_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

}  // namespace plait

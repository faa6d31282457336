#include "bindings/shortcut.h"

#include <structmember.h>

#include "base/error.h"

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

// These give null if they decline the call.

[[gnu::noinline]] PyObject* try_picks(const Shortcut& shortcut,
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

[[gnu::always_inline]] inline PyObject* try_arguments(const Shortcut& shortcut,
                                                      std::span<PyObject* const> arguments) {
  if (shortcut.one_batch && !are_one_batch(arguments)) return nullptr;
  if (shortcut.arity != 0 && arguments.size() != shortcut.arity) return nullptr;
  if (shortcut.first_class && !shortcut.first_class.is(nb::handle(arguments[0]).type())) {
    return nullptr;
  }
  return shortcut.picks.empty() ? shortcut.operation.try_record(arguments)
                                : try_picks(shortcut, arguments);
}

// For one that has nothing to check or to pick but the number of arguments.
PyObject* try_plain(const Shortcut& shortcut, std::span<PyObject* const> arguments) {
  return arguments.size() == shortcut.arity ? shortcut.operation.try_record(arguments) : nullptr;
}

PyObject* try_list(const Shortcut& shortcut, std::span<PyObject* const> arguments) {
  if (arguments.size() != 1 || !PyList_CheckExact(arguments[0])) return nullptr;
  // It holds the items itself, since another thread could change the list.
  nb::object few[3], many;
  static_assert(sizeof(nb::object) == sizeof(PyObject*));
  PyObject** items = reinterpret_cast<PyObject**>(few);
  size_t count;
  {
    const nb::ft_object_guard guard(arguments[0]);
    count = size_t(PyList_GET_SIZE(arguments[0]));
    if (count > std::size(few)) {
      many = checked(PyList_AsTuple(arguments[0]));
      items = &PyTuple_GET_ITEM(many.ptr(), 0), count = size_t(PyTuple_GET_SIZE(many.ptr()));
    } else {
      for (size_t at = 0; at < count; ++at)
        items[at] = Py_NewRef(PyList_GET_ITEM(arguments[0], at));
    }
  }
  return try_arguments(shortcut, {items, count});
}

PyObject* try_native(const Shortcut& shortcut, std::span<PyObject* const> arguments) {
  if (arguments.size() != shortcut.arity) return nullptr;
  nb::object result = call_python(shortcut.native, arguments);
  return result.ptr() == Py_NotImplemented ? nullptr : result.release().ptr();
}

[[gnu::noinline]] PyObject* call_function(const Shortcut& shortcut,
                                          std::span<PyObject* const> arguments,
                                          PyObject* keywords) {
  return guarded([&] { return call_python(shortcut.function, arguments, keywords); });
}

template <auto try_call>
PyObject* call_shortcut(PyObject* self, PyObject* const* given, size_t count, PyObject* keywords) {
  const Shortcut& shortcut = reinterpret_cast<ShortcutObject*>(self)->shortcut;
  const std::span arguments(given, size_t(PyVectorcall_NARGS(count)));
  try {
    if (PyObject* result = keywords ? nullptr : try_call(shortcut, arguments)) return result;
  } catch (const Error&) {
    // The function will raise it, in its own words.
  } catch (const std::exception&) {
    return raise_current_exception(), nullptr;
  }
  return call_function(shortcut, arguments, keywords);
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
  const bool is_plain =
      shortcut.arity != 0 && !shortcut.one_batch && !shortcut.first_class && shortcut.picks.empty();
  created->call = shortcut.native       ? call_shortcut<try_native>
                  : shortcut.takes_list ? call_shortcut<try_list>
                  : is_plain            ? call_shortcut<try_plain>
                                        : call_shortcut<try_arguments>;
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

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

nb::object try_list(const Shortcut& shortcut, PyObject* list) {
  if (!PyList_CheckExact(list)) return {};
  const nb::object items = checked(PyList_AsTuple(list));
  const std::span all(&PyTuple_GET_ITEM(items.ptr(), 0), size_t(PyTuple_GET_SIZE(items.ptr())));
  if (shortcut.order.empty()) return shortcut.operation.try_record(all);
  std::array<PyObject*, 4> ordered;
  if (all.size() != shortcut.order.size() || all.size() > ordered.size()) return {};
  for (size_t slot = 0; slot < all.size(); ++slot) ordered[slot] = all[shortcut.order[slot]];
  return shortcut.operation.try_record({ordered.data(), all.size()});
}

PyObject* call_shortcut(PyObject* self, PyObject* const* arguments, size_t flagged_count,
                        PyObject* keywords) {
  const Shortcut& shortcut = reinterpret_cast<ShortcutObject*>(self)->shortcut;
  const auto count = size_t(PyVectorcall_NARGS(flagged_count));
  return guarded([&] {
    nb::object result;
    if (!keywords && count == shortcut.arity) {
      result = shortcut.takes_list ? try_list(shortcut, arguments[0])
                                   : shortcut.operation.try_record({arguments, count});
    }
    return result ? result : call_python(shortcut.function, {arguments, count}, keywords);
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

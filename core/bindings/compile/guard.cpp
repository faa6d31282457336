#include "bindings/compile/guard.h"

#include "base/error.h"
#include "bindings/handle.h"

namespace plait {
namespace {

// CPython gives a class a new number whenever it or one of its bases changes.
PyTypeObject* versioned_class(PyObject* object) {
  return PyType_Check(object) ? reinterpret_cast<PyTypeObject*>(object) : Py_TYPE(object);
}

// CPython gives a dict a new number at each change. From 3.13 on it does not when the dict is an
// object's, and that is assigned an attribute. Zero stands for no number.
uint64_t version_of_dict([[maybe_unused]] PyObject* object) {
#if PY_VERSION_HEX < 0x030D0000 && !defined(Py_GIL_DISABLED)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  if (PyDict_CheckExact(object)) return reinterpret_cast<PyDictObject*>(object)->ma_version_tag;
#pragma GCC diagnostic pop
#endif
  return 0;
}

nb::object contents_of_array(nb::handle array) {
  return nb::make_tuple(array.attr("shape"), array.attr("dtype"), array.attr("tobytes")());
}

nb::object or_null(PyObject* found) {
  if (!found) PyErr_Clear();
  return nb::steal(found);
}

// The commonest attributes can be had in a fraction of the time of a general lookup.
auto getter_for(PyObject* owner, nb::handle name) -> PyObject* (*)(PyObject*, PyObject*) {
  const auto is = [&](const char* text) { return nb::str(text).equal(name); };
  if (PyFunction_Check(owner) && is("__code__")) {
    return [](PyObject* function, PyObject*) { return Py_NewRef(PyFunction_GET_CODE(function)); };
  }
  if (PyFunction_Check(owner) && is("__globals__")) {
    return
        [](PyObject* function, PyObject*) { return Py_NewRef(PyFunction_GET_GLOBALS(function)); };
  }
  if (is("__dict__")) {
    return [](PyObject* object, PyObject*) { return PyObject_GenericGetDict(object, nullptr); };
  }
  return PyObject_GetAttr;
}

}  // namespace

Guard::Guard(nb::iterable roots, std::vector<nb::object> tensors) : tensors_(std::move(tensors)) {
  for (nb::handle root : roots) {
    Check check(root);
    roots_.emplace_back(checked(PyWeakref_NewRef(check.address, nullptr)), std::move(check));
  }
}

Guard::Check::Check(nb::handle observation) {
  const nb::object value = observation.attr("value");
  address = value.ptr(), type = Py_TYPE(address);
  // A parameter may refer to its model. The trace is dropped when it is.
  const Handle* handle = Handle::or_null(value);
  const bool is_parameter = handle && std::holds_alternative<Handle::Parameter>(handle->target);
  is_constant = nb::cast<bool>(observation.attr("is_constant"));
  if (is_constant && !is_parameter) kept = value;
  if (nb::cast<bool>(observation.attr("is_array"))) bytes = contents_of_array(value);
  if (PyTypeObject* changing = versioned_class(address);
      !is_constant && !PyType_HasFeature(changing, Py_TPFLAGS_IMMUTABLETYPE)) {
    nb::hasattr(nb::handle(reinterpret_cast<PyObject*>(changing)), "__call__");  // This numbers it.
    version = changing->tp_version_tag;
    if (version == 0) fail(Fault::state, "expected a class whose changes Python counts");
  }
  if (const nb::object listed = observation.attr("items"); !listed.is_none()) {
    items.emplace();
    for (nb::handle item : listed) items->emplace_back(item);
  }
  for (auto [members, field] : {std::pair(&attributes, "attributes"), {&entries, "entries"}}) {
    for (const auto [name, member] : nb::cast<nb::dict>(observation.attr(field))) {
      members->push_back({nb::borrow(name), getter_for(address, name),
                          member.is_none() ? nullptr : std::make_unique<Check>(member)});
    }
  }
  for (const Check& item : items ? std::span(*items) : std::span<Check>()) {
    if (!item.is_constant) changeable.push_back(&item);
  }
  for (const Member& entry : entries) {
    if (entry.check && !entry.check->is_constant) changeable.push_back(entry.check.get());
  }
}

bool Guard::holds() const {
  return std::ranges::all_of(
      roots_, [](const auto& root) { return root.second.holds(referent(root.first).ptr()); });
}

bool Guard::Check::has_same_contents(PyObject* object) const {
  if (Py_TYPE(object) != type) return false;
  if (version != 0 && versioned_class(object)->tp_version_tag != version) return false;
  const uint64_t current = version_of_dict(object);
  if (current == 0) return has_same_members(object);
  // Checking an item may let other threads run, which could then free the next.
  const auto is_unchanged = [&] { return version_of_dict(object) == current; };
  const auto still_holds = [&](const Check* check) {
    return is_unchanged() && check->has_same_contents(nb::borrow(check->address).ptr());
  };
  if (current == checked_version) {
    const bool holds = std::ranges::all_of(changeable, still_holds);
    if (is_unchanged()) return holds;
  }
  if (!has_same_members(object)) return false;
  checked_version = current;
  return true;
}

bool Guard::Check::has_same_members(PyObject* object) const {
  if (items && !has_same_items(object)) return false;
  for (const auto& [name, get, check] : attributes) {
    if (!check->holds(or_null(get(object, name.ptr())).ptr())) return false;
  }
  for (const auto& [name, get, check] : entries) {
    const nb::ft_object_guard lock(object);
    const nb::object found = nb::borrow(PyDict_GetItemWithError(object, name.ptr()));
    if (check ? !check->holds(found.ptr()) : found.is_valid()) return false;
  }
  return !bytes || bytes.equal(contents_of_array(object));
}

// Checking an item may let other threads run, so each is held meanwhile.
bool Guard::Check::has_same_items(PyObject* object) const {
  const nb::ft_object_guard lock(object);
  const std::vector<Check>& checks = *items;
  if (!PyDict_Check(object)) {
    for (size_t at = 0; size_t(PySequence_Fast_GET_SIZE(object)) == checks.size(); ++at) {
      if (at == checks.size()) return true;
      if (!checks[at].holds(nb::borrow(PySequence_Fast_GET_ITEM(object, at)).ptr())) break;
    }
    return false;
  }
  Py_ssize_t position = 0;
  size_t at = 0;
  for (PyObject *key, *value; PyDict_Next(object, &position, &key, &value); at += 2) {
    if (at == checks.size() || key != checks[at].address || value != checks[at + 1].address)
      return false;
    if (checks[at].is_constant && checks[at + 1].is_constant) continue;
    const nb::object held_key = nb::borrow(key), held_value = nb::borrow(value);
    if (!checks[at].holds(key) || !checks[at + 1].holds(value)) return false;
  }
  return at == checks.size();
}

}  // namespace plait

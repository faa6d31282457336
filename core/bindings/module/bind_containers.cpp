// Notices that one of Python's containers has changed. `plait.map` asks at every read.
#include "bindings/module/bind.h"

namespace plait {
namespace {

bool has_entries(nb::handle dict, nb::handle kept) {
  if (PyDict_GET_SIZE(dict.ptr()) != PyDict_GET_SIZE(kept.ptr())) return false;
  PyObject *key, *value, *kept_key, *kept_value;
  for (Py_ssize_t at = 0, kept_at = 0; PyDict_Next(kept.ptr(), &kept_at, &kept_key, &kept_value);) {
    if (!PyDict_Next(dict.ptr(), &at, &key, &value)) return false;
    if (key != kept_key || value != kept_value) return false;
  }
  return true;
}

bool has_items(nb::handle container, nb::handle kept) {
  const auto items = [](nb::handle sequence) {
    return std::span(PySequence_Fast_ITEMS(sequence.ptr()),
                     size_t(PySequence_Fast_GET_SIZE(sequence.ptr())));
  };
  PyObject* sequence = PySequence_Fast(container.ptr(), "expected a container");
  // A deque or a set raises this if another thread changes it meanwhile.
  if (!sequence && PyErr_ExceptionMatches(PyExc_RuntimeError)) return PyErr_Clear(), false;
  return std::ranges::equal(items(checked(sequence)), items(kept));
}

bool has_bytes(nb::handle array, nb::bytes kept) {
  const nb::bytes now(array.attr("tobytes")());
  return std::string_view(now.c_str(), now.size()) == std::string_view(kept.c_str(), kept.size());
}

// `kept` is a dict of its entries, a tuple of its items, an array's bytes, or only its length.
// Items are compared by identity, since `==` on tensors would record an operation.
bool is_unchanged(nb::handle container, nb::handle kept) {
  const nb::ft_object_guard guard(container);
  if (PyTuple_Check(kept.ptr())) return has_items(container, kept);
  if (PyDict_Check(kept.ptr()))
    return PyDict_Check(container.ptr()) && has_entries(container, kept);
  if (PyBytes_Check(kept.ptr())) return has_bytes(container, nb::borrow<nb::bytes>(kept));
  return nb::len(container) == nb::cast<size_t>(kept);
}

}  // namespace

void bind_containers(nb::module_& module) {
  module.def("are_unchanged", [](nb::tuple watched) {
    return std::all_of(watched.begin(), watched.end(), [](nb::handle each) {
      const auto pair = nb::cast<nb::tuple>(each);
      return is_unchanged(pair[0], pair[1]);
    });
  });
}

}  // namespace plait

#include "bindings/compile/arguments.h"

namespace plait {

Arguments::Arguments(nb::handle positional, PyObject* keywords) {
  add(positional.ptr(), 0);
  if (keywords && PyDict_Size(keywords) > 0) add(keywords, 0);
}

void Arguments::add_tensor(PyObject* object, const Handle& handle) {
  // A function can tell whether it has got one tensor twice. Finding out takes quadratic time.
  constexpr size_t most_tensors = 256;
  usable_ &= tensors.size() < most_tensors;
  size_t first = 0;
  while (usable_ && first < tensors.size() && tensors[first].ptr() != object) ++first;
  tensors.push_back(nb::borrow(object));
  if (std::holds_alternative<Handle::Parameter>(handle.target)) {
    return words_.push_back(reinterpret_cast<uintptr_t>(object));
  }
  const Type& type = handle.type_but_lengths();
  words_.push_back(first << 8 | type.shape.rank() << 2 | size_t(type.dtype));
  for (int64_t length : type.shape) {
    words_.push_back(uint64_t(length < 2 || length > UINT32_MAX ? length : 2));
    lengths_.push_back(uint32_t(length));
  }
  if (const Handle::InGraph* own = handle.in_graph()) {
    several_graphs |= place && place->graph != own->graph;
    has_view |= own->view != 0;
    place = own;
  }
}

// Each value's words start with its class, which says how to read the rest.
void Arguments::add(PyObject* value, size_t depth) {
  constexpr size_t deepest = 64;
  PyTypeObject* type = Py_TYPE(value);
  words_.push_back(reinterpret_cast<uintptr_t>(type));
  if (const Handle* handle = Handle::or_null(value)) return add_tensor(value, *handle);
  if (PyTuple_Check(value) || type == &PyList_Type || type == &PyDict_Type) {
    usable_ &= depth < deepest;
    if (!usable_) return;
    // A copy, since another thread could change a list or a dict.
    const nb::object entries =
        type == &PyDict_Type ? checked(PyDict_Items(value)) : nb::borrow(value);
    const nb::object items =
        PyTuple_Check(value) ? entries : checked(PyList_AsTuple(entries.ptr()));
    const Py_ssize_t count = PyTuple_GET_SIZE(items.ptr());
    words_.push_back(uint64_t(count));
    for (Py_ssize_t at = 0; at < count; ++at) add(PyTuple_GET_ITEM(items.ptr(), at), depth + 1);
  } else if (int overflow = 0; (type == &PyLong_Type || type == &PyBool_Type) &&
                               (PyLong_AsLongLongAndOverflow(value, &overflow), !overflow)) {
    words_.push_back(uint64_t(PyLong_AsLongLong(value)));
  } else if (type == &PyFloat_Type) {
    words_.push_back(std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(value)));
  } else if (type->tp_hash == PyBaseObject_Type.tp_hash || value == Py_None ||
             !PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE)) {
    words_.push_back(reinterpret_cast<uintptr_t>(value));
  } else {
    // One of Python's or NumPy's own values, such as a string.
    usable_ &= type->tp_hash != PyObject_HashNotImplemented;
    settings_.push_back(nb::borrow(value));
  }
}

nb::object Arguments::key(bool train, bool any_lengths, RecentKeys& recent) const {
  if (!usable_) return {};
  const auto lengths = std::span(lengths_).first(any_lengths ? 0 : lengths_.size());
  const char mode = char(train | any_lengths << 1);
  uint64_t mixed = mode;
  for (uint64_t word : words_) mixed = std::rotl(mixed, 7) + word;
  for (uint32_t length : lengths) mixed = std::rotl(mixed, 7) + length;
  const size_t middle = words_.size() * sizeof(uint64_t), end = middle + lengths.size_bytes();
  nb::object& known = recent[hash_step(0, mixed) % recent.size()];
  const auto text = [&] { return PyBytes_AS_STRING(known.ptr()); };
  if (!known || size_t(PyBytes_GET_SIZE(known.ptr())) != end + 1 || text()[end] != mode ||
      std::memcmp(text(), words_.data(), middle) != 0 ||
      std::memcmp(text() + middle, lengths.data(), end - middle) != 0) {
    known = checked(PyBytes_FromStringAndSize(nullptr, Py_ssize_t(end + 1)));
    std::memcpy(text(), words_.data(), middle);
    std::memcpy(text() + middle, lengths.data(), end - middle);
    text()[end] = mode;
  }
  nb::object packed = known;
  if (settings_.empty()) return packed;
  nb::object key = checked(PyTuple_New(Py_ssize_t(1 + settings_.size())));
  PyTuple_SET_ITEM(key.ptr(), 0, packed.release().ptr());
  for (size_t at = 0; at < settings_.size(); ++at) {
    PyTuple_SET_ITEM(key.ptr(), 1 + at, Py_NewRef(settings_[at].ptr()));
  }
  return key;
}

}  // namespace plait

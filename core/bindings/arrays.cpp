#include "bindings/arrays.h"

#include "base/error.h"

namespace plait {
namespace {

DType buffer_dtype(const Py_buffer& buffer) {
  std::string_view format = buffer.format;
  // These say that it is unaligned or little-endian, neither of which matters to a copy here.
  if (format.find_first_of("=^<") == 0) format.remove_prefix(1);
  if (format == "f") return DType::float32;
  if (format == "?") return DType::boolean;
  if ((format == "l" || format == "q") && buffer.itemsize == 8) return DType::int64;
  fail(Fault::type, "expected an array of float32, int64 or bool");
}

// Keeps an array alive for NumPy.
struct Holder {
  explicit Holder(std::shared_ptr<Array> held) : array(std::move(held)) {
    array->packed.add_view();
  }
  ~Holder() { array->packed.drop_view(); }
  Holder(const Holder&) = delete;

  std::shared_ptr<Array> array;
};

template <class... Traits>
nb::object share(std::shared_ptr<Array> array) {
  const Type& type = array->type;
  std::array<size_t, Shape::max_rank> lengths;
  std::ranges::copy(type.shape, lengths.begin());
  auto holder = std::make_unique<Holder>(array);
  const nb::capsule owner(holder.get(), [](void* held) noexcept {
    std::unique_ptr<Holder>(static_cast<Holder*>(held));
  });
  static_cast<void>(holder.release());  // The capsule owns it now.
  return nb::ndarray<nb::numpy, Traits...>(array->data(), type.shape.rank(), lengths.data(), owner,
                                           nullptr, numpy_dtype(type.dtype))
      .cast();
}

}  // namespace

nb::dlpack::dtype numpy_dtype(DType dtype) {
  nb::dlpack::dtype found;
  with_dtype(dtype, [&]<class T>(T) { found = nb::dtype<T>(); });
  return found;
}

std::shared_ptr<Array> from_numpy(nb::handle given) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(given.ptr(), &buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) {
    throw nb::python_error();
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held(&buffer, PyBuffer_Release);
  const std::vector<int64_t> lengths(buffer.shape, buffer.shape + buffer.ndim);
  const Type type(Shape(lengths), buffer_dtype(buffer));
  auto copy = Array::from_host(type, buffer.buf);
  if (type.dtype != DType::boolean) return copy;
  // NumPy takes any byte but zero as true; C++ allows only 1.
  for (uint8_t& byte : std::span(copy->data<uint8_t>(), type.size)) byte = byte != 0;
  return copy;
}

std::shared_ptr<Array> from_integers(nb::handle sequence) {
  // A copy, since another thread could change a list.
  const nb::object items = checked(PySequence_Tuple(sequence.ptr()));
  std::vector<int64_t> values(size_t(PyTuple_GET_SIZE(items.ptr())));
  for (size_t at = 0; at < values.size(); ++at) {
    PyObject* item = PyTuple_GET_ITEM(items.ptr(), at);
    if (!PyLong_CheckExact(item)) return nullptr;
    int overflow = 0;
    values[at] = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (overflow) return nullptr;
  }
  return Array::from_host(Type(Shape{int64_t(values.size())}, DType::int64), values.data());
}

nb::object to_numpy(std::shared_ptr<Array> array, bool writable) {
  array = on_device(decoded(std::move(array)), host());
  return writable ? share<>(std::move(array)) : share<nb::ro>(std::move(array));
}

nb::object shape_tuple(const Shape& shape) {
  nb::object tuple = checked(PyTuple_New(Py_ssize_t(shape.rank())));
  for (size_t axis = 0; axis < shape.rank(); ++axis) {
    PyTuple_SET_ITEM(tuple.ptr(), axis, nb::int_(shape[axis]).release().ptr());
  }
  return tuple;
}

}  // namespace plait

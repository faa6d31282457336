// DyNet's programs pass numbers in short lists, for which NumPy costs more than the operation does.
// These read the common forms. They give None for anything else, which Python converts or refuses.
#include "bindings/arrays.h"
#include "bindings/dynet/graphs.h"
#include "bindings/module/bind.h"
#include "values/update.h"

namespace plait {
namespace {

bool read_item(PyObject* item, float& number) {
  if (!PyFloat_Check(item) && !PyLong_CheckExact(item)) return false;
  number = float(PyFloat_Check(item) ? PyFloat_AS_DOUBLE(item) : PyLong_AsDouble(item));
  return number != -1 || !PyErr_Occurred();
}

bool read_item(PyObject* item, int64_t& number) {
  if (!PyLong_CheckExact(item) && !PyIndex_Check(item)) return false;
  number = PyNumber_AsSsize_t(item, nullptr);
  return number != -1 || !PyErr_Occurred();
}

template <class T>
std::shared_ptr<Array> new_row(size_t count) {
  const auto length = int64_t(count);
  return std::make_shared<Array>(std::is_same_v<T, float> ? Type({1, length})
                                                          : Type({length}, DType::int64));
}

template <class T>
std::shared_ptr<Array> from_items(const nb::tuple& items) {
  auto array = new_row<T>(items.size());
  T* next = array->template data<T>();
  for (nb::handle item : items) {
    if (!read_item(item.ptr(), *next++)) return nullptr;
  }
  return array;
}

template <class T, class Stored>
std::shared_ptr<Array> from_elements(const Py_buffer& buffer) {
  if (buffer.itemsize != sizeof(Stored)) return nullptr;
  auto array = new_row<T>(buffer.shape[0]);
  const Py_ssize_t stride = buffer.strides ? buffer.strides[0] : buffer.itemsize;
  for (Py_ssize_t at = 0; at < buffer.shape[0]; ++at) {
    Stored element;
    std::memcpy(&element, static_cast<const char*>(buffer.buf) + at * stride, sizeof element);
    array->template data<T>()[at] = T(element);
  }
  return array;
}

template <class T>
std::shared_ptr<Array> from_buffer(nb::handle given) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(given.ptr(), &buffer, PyBUF_RECORDS_RO) < 0) return nullptr;
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held(&buffer, PyBuffer_Release);
  const std::string_view format = buffer.ndim == 1 ? buffer.format : "";
  if (format == "l" || format == "q") return from_elements<T, int64_t>(buffer);
  if (format == "i") return from_elements<T, int32_t>(buffer);
  if constexpr (std::is_same_v<T, float>) {
    if (format == "d") return from_elements<T, double>(buffer);
    if (format == "f") return from_elements<T, float>(buffer);
  }
  return nullptr;
}

// From a list, a tuple or an array of one axis. Null for anything else, and for no numbers at all.
template <class T>
std::shared_ptr<Array> read_numbers(nb::handle given) {
  std::shared_ptr<Array> array;
  if (PyList_CheckExact(given.ptr()) || PyTuple_CheckExact(given.ptr())) {
    array = from_items<T>(nb::tuple(given));
  } else if (PyObject_CheckBuffer(given.ptr()) &&
             !PyType_HasFeature(Py_TYPE(given.ptr()), Py_TPFLAGS_HEAPTYPE)) {
    // The buffer of a subclass, such as a masked array, may not be all of its value.
    array = from_buffer<T>(given);
  }
  if (!array) PyErr_Clear();
  return array && array->type.size > 0 ? array : nullptr;
}

nb::object constant_of(const Frontend& frontend, std::shared_ptr<Array> array) {
  if (!array) return nb::none();
  return Handle::make(Handle::checked_class(frontend.tensor_class), std::move(array));
}

// This and the next stand in for Python's functions, so they take a name that only errors need.
nb::object shape_of(const Frontend& frontend, nb::handle, nb::handle x) {
  const bool is_expression = x.type().is(frontend.tensor_class);
  return is_expression ? shape_tuple(Handle::of(x).type().shape) : nb::not_implemented();
}

// Each index must be below `limit`. The one at position i then has `i * stride` added to it.
nb::object indices(const Frontend& frontend, nb::handle, nb::handle given, int64_t limit,
                   int64_t stride) {
  std::shared_ptr<Array> array = read_numbers<int64_t>(given);
  if (!array) return nb::not_implemented();
  for (size_t at = 0; at < array->type.size; ++at) {
    int64_t& index = array->data<int64_t>()[at];
    if (index < 0 || index >= limit) return nb::not_implemented();
    index += int64_t(at) * stride;
  }
  return constant_of(frontend, std::move(array));
}

// Gives NotImplemented unless it is given the number of a row, and just that row's numbers.
nb::object init_row(const Frontend& frontend, nb::handle table, nb::handle index,
                    nb::handle given) {
  Weights& weights = *Handle::of(table).parameter();
  const int64_t rows = weights.type.shape.rank() > 1 ? weights.type.shape[1] : 0;
  int64_t row = -1;
  if (PyLong_CheckExact(index.ptr())) read_item(index.ptr(), row);
  const auto values = row >= 0 && row < rows ? read_numbers<float>(given) : nullptr;
  if (!values || values->type.size * rows != weights.type.size) return nb::not_implemented();
  release_weights(frontend);
  assign_row(weights, row, *values);
  return nb::none();
}

// A row of bools that is true at the indices.
nb::object mask_of(const Frontend& frontend, nb::handle indices, int64_t length) {
  const Array& given = *Handle::of(indices).constant();
  if (given.type.dtype != DType::int64) fail(Fault::type, "expected indices");
  const std::span listed(given.data<int64_t>(), given.type.size);
  check_indices(listed, size_t(length), false);
  const std::shared_ptr<Array> mask = Array::zeros({{1, length}, DType::boolean});
  for (int64_t index : listed) mask->data<bool>()[index] = true;
  return constant_of(frontend, mask);
}

// A constant, as a tensor of the current graph.
nb::object input(const Frontend& frontend, const std::shared_ptr<Array>& array) {
  const nb::object owner = frontend.current_graph();
  Graph& graph = nb::cast<Graph&>(owner);
  nb::object made, hook;
  {
    const Graph::Use use(graph);
    const Graph::Place place = graph.add_handle(graph.tape().constant(array));
    made = Handle::make(Handle::checked_class(frontend.tensor_class),
                        Handle::InGraph{place, owner, &graph});
    hook = graph.after_recording;
  }
  if (hook) call_python_with(hook, made);
  return made;
}

// `dim` is a length or a tuple of them, in DyNet's order.
nb::object filled(const Frontend& frontend, nb::handle dim, nb::handle batch, nb::handle value) {
  constexpr size_t most_elements = 1 << 24;
  const bool is_tuple = PyTuple_CheckExact(dim.ptr());
  const size_t axes = is_tuple ? PyTuple_GET_SIZE(dim.ptr()) : 1;
  if (axes == 0 || axes >= Shape::max_rank) return nb::none();
  std::array<int64_t, Shape::max_rank> lengths;
  float number = 0;
  bool usable = read_item(value.ptr(), number);
  for (size_t axis = 0, size = 1; usable && axis <= axes; ++axis) {
    PyObject* given = is_tuple && axis > 0 ? PyTuple_GET_ITEM(dim.ptr(), axes - axis) : dim.ptr();
    int64_t& length = lengths[axis];
    usable = read_item(axis == 0 ? batch.ptr() : given, length) && length > 0 &&
             size_t(length) <= most_elements && (size *= length) <= most_elements;
  }
  if (!usable) return PyErr_Clear(), nb::none();
  const auto array = std::make_shared<Array>(Shape(std::span(lengths.data(), axes + 1)));
  std::fill_n(array->data(), array->type.size, number);
  return input(frontend, array);
}

}  // namespace

void bind_dynet_inputs(nb::module_& module) {
  const auto anything = nb::arg().none();
  module.def("shape_of", shape_of, nb::arg(), nb::arg(), anything);
  module.def("read_indices", indices, nb::arg(), nb::arg(), anything, nb::arg(), nb::arg() = 0);
  module.def(
      "read_vector",
      [](const Frontend& frontend, nb::handle given) {
        return constant_of(frontend, read_numbers<float>(given));
      },
      nb::arg(), anything);
  module.def("init_row", init_row, nb::arg(), nb::arg(), anything, anything);
  module.def("mask_of", mask_of);
  module.def("filled_input", filled, nb::arg(), anything, anything, anything);
  module.def("input", [](const Frontend& frontend, nb::handle constant) {
    return input(frontend, Handle::of(constant).constant());
  });
}

}  // namespace plait

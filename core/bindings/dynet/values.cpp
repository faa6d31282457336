// Reading an expression as DyNet gives it: in float64, and mostly as lists. These are several times
// quicker than going through NumPy. One that gives NotImplemented leaves the case to Python.
#include <nanobind/ndarray.h>

#include <charconv>

#include "bindings/handle.h"
#include "bindings/module/bind.h"

namespace plait {
namespace {

void read_into(nb::handle expression, nb::handle array) {
  const Handle& handle = Handle::of(expression);
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_F_CONTIGUOUS | PyBUF_WRITABLE) < 0) {
    throw nb::python_error();
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held(&buffer, PyBuffer_Release);
  if (size_t(buffer.len) != handle.type().size * sizeof(double)) {
    fail(Fault::value, "expected room for ", handle.type().size, " doubles");
  }
  handle.read_into(static_cast<double*>(buffer.buf));
}

nb::object as_list(nb::handle expression) {
  const Handle& handle = Handle::of(expression);
  SmallVector<double, 128> values(handle.type().size);
  handle.read_into(values.data());
  nb::object list = checked(PyList_New(Py_ssize_t(values.size())));
  for (size_t at = 0; at < values.size(); ++at) {
    PyList_SET_ITEM(list.ptr(), at, checked(PyFloat_FromDouble(values[at])).release().ptr());
  }
  return list;
}

nb::object as_number(nb::handle expression) {
  const Handle& handle = Handle::of(expression);
  if (handle.type().size != 1) return nb::not_implemented();
  double value;
  handle.read_into(&value);
  return nb::float_(value);
}

nb::object as_number_or_list(nb::handle expression) {
  const Type& type = Handle::of(expression).type();
  if (type.shape.rank() > 2) return nb::not_implemented();
  return type.size == 1 ? as_number(expression) : as_list(expression);
}

void compute(nb::handle expression) {
  Handle::of(expression).read_with([](const Type&, const std::byte*, void*) {}, nullptr);
}

// The shape in DyNet's order, and the size of the batch.
nb::object dim(nb::handle expression) try {
  const Handle& handle = Handle::of(expression);
  if (const Handle::InGraph* place = handle.in_graph()) {
    const Graph::Use use(*place->graph);
    place->graph->find(*place);  // It throws if the expression is stale.
  }
  const Shape& shape = handle.type().shape;
  if (shape.rank() == 0) fail(Fault::value, "expected a batch axis");
  const size_t axes = shape.rank() - 1;
  const nb::object lengths = checked(PyTuple_New(Py_ssize_t(axes)));
  for (size_t axis = 0; axis < axes; ++axis) {
    PyTuple_SET_ITEM(lengths.ptr(), axis, nb::int_(shape[axes - axis]).release().ptr());
  }
  return checked(PyTuple_Pack(2, lengths.ptr(), nb::int_(shape[0]).ptr()));
} catch (const Error& error) {
  throw error.in("dim");
}

// Each number as printf's "%+15.8e " gives it, but several times as fast, and in any locale.
nb::bytes as_text(nb::ndarray<const float, nb::ndim<1>, nb::c_contig> numbers) {
  constexpr size_t width = 16;
  std::string text(width * numbers.size(), ' ');
  for (size_t at = 0; at < numbers.size(); ++at) {
    const float number = numbers.data()[at];
    char* field = &text[width * at + (std::isfinite(number) ? 0 : width - sizeof("+inf"))];
    *field = std::signbit(number) && !std::isnan(number) ? '-' : '+';
    std::to_chars(field + 1, &text[width * at + width - 1], std::abs(number),
                  std::chars_format::scientific, 8);
  }
  return nb::bytes(text.data(), text.size());
}

}  // namespace

void bind_dynet_values(nb::module_& module) {
  module.def("read_doubles", read_into);
  module.def("read_list", as_list);
  module.def("read_number", as_number);
  module.def("read_number_or_list", as_number_or_list);
  module.def("numbers_as_text", as_text);
  module.def("compute", compute);
  module.def("dim", dim);
}

}  // namespace plait

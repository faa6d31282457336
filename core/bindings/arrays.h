// Between the core's arrays and NumPy's.
#pragma once

#include <nanobind/ndarray.h>

#include "bindings/interpreter.h"
#include "values/array.h"

namespace plait {

nb::dlpack::dtype numpy_dtype(DType dtype);
// Copies a contiguous float32, int64 or bool array.
std::shared_ptr<Array> from_numpy(nb::handle array);
// Copies a list or a tuple of Python's integers. Null if it holds anything else, or one too large.
std::shared_ptr<Array> from_integers(nb::handle sequence);
// Shares the elements, and keeps them alive. Those on a GPU are copied to the host first.
nb::object to_numpy(std::shared_ptr<Array> array, bool writable);

nb::object shape_tuple(const Shape& shape);

}  // namespace plait

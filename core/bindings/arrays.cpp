#include "bindings/arrays.h"

#include <nanobind/ndarray.h>

#include "base/error.h"

namespace plait {
namespace {

nb::dlpack::dtype numpy_dtype(DType dtype) {
  nb::dlpack::dtype found;
  with_dtype(dtype, [&]<class T>(T) { found = nb::dtype<T>(); });
  return found;
}

template <class... Traits>
nb::object share(std::shared_ptr<Array> array) {
  using Holder = std::shared_ptr<Array>;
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

std::shared_ptr<Array> from_numpy(nb::handle given) {
  nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu> array;
  if (nb::try_cast(given, array, false)) {
    for (DType dtype : {DType::float32, DType::int64, DType::boolean}) {
      if (array.dtype() != numpy_dtype(dtype)) continue;
      const Type type(Shape({array.shape_ptr(), array.ndim()}), dtype);
      auto copy = Array::copy_of(type, array.data());
      if (dtype != DType::boolean) return copy;
      // NumPy takes any byte but zero as true; C++ allows only 1.
      for (uint8_t& byte : std::span(copy->data<uint8_t>(), type.size)) byte = byte != 0;
      return copy;
    }
  }
  fail(Fault::type, "expected a contiguous array of float32, int64 or bool");
}

nb::object to_numpy(std::shared_ptr<Array> array, bool writable) {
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

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "backend/cuda/open.h"
#include "base/error.h"
#include "bindings/arrays.h"
#include "bindings/handle.h"
#include "bindings/module/bind.h"
#include "values/update.h"

namespace plait {
namespace {

size_t open_gpu(size_t ordinal, const std::vector<nb::bytes>& given) {
  std::vector<std::string> folders;
  for (const nb::bytes& folder : given) folders.emplace_back(folder.c_str(), folder.size());
  const WithoutPython outside;
  return cuda::open_gpu(ordinal, folders).number;
}

void move_parameters(const std::vector<nb::object>& parameters, size_t device) try {
  std::vector<std::shared_ptr<Weights>> weights;
  for (nb::handle parameter : parameters) weights.push_back(Handle::of(parameter).parameter());
  const WithoutPython outside;
  move_weights(weights, device_numbered(device));
} catch (const Error& error) {
  throw error.in("to");
}

nb::object move_constant(nb::handle constant, size_t device) try {
  const Handle::Constant& array = Handle::of(constant).constant();
  const Handle::Constant moved(on_device(array, device_numbered(device)), array.history);
  return Handle::make(Py_TYPE(constant.ptr()), moved);
} catch (const Error& error) {
  throw error.in("to");
}

// A finished copy of a tensor that is on a GPU, as a DLPack capsule. The copy has a pool of its
// own, since freeing a pool's chunk waits for all streams, and the consumer's are among them.
nb::object export_from_gpu(nb::handle tensor, int ordinal) try {
  const Handle& handle = Handle::of(tensor);
  const Handle::InGraph* place = handle.in_graph();
  const std::shared_ptr<Array> value = place ? place->graph->read(*place, false) : handle.stored();
  Device& device = value->device;
  const Type& type = value->type;
  const auto pool = std::make_shared<Pool>(
      Pool::Settings{.max_chunk = 256, .first = device.pool()->settings().first});
  auto block = std::make_unique<Block>(pool->allocate(type.bytes()));
  std::byte* elements = block->data();
  device.copy(elements, value->data(), type.bytes());
  device.wait();
  const nb::capsule owner(
      block.get(), [](void* held) noexcept { std::unique_ptr<Block>(static_cast<Block*>(held)); });
  static_cast<void>(block.release());  // The capsule owns it now.
  const std::vector<size_t> lengths(type.shape.begin(), type.shape.end());
  return nb::ndarray<>(elements, lengths.size(), lengths.data(), owner, nullptr,
                       numpy_dtype(type.dtype), nb::device::cuda::value, ordinal)
      .cast();
} catch (const Error& error) {
  throw error.in("dlpack");
}

}  // namespace

void bind_devices(nb::module_& module) {
  module.def("device_name", [](size_t number) { return device_numbered(number).name; });
  module.def("gpu_count", cuda::gpu_count);
  module.def("open_gpu", open_gpu);
  module.def("move_parameters", move_parameters);
  module.def("move_constant", move_constant);
  module.def("export_from_gpu", export_from_gpu);
}

}  // namespace plait

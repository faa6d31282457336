#include "values/array.h"

namespace plait {

std::shared_ptr<Array> Array::from_host(const Type& type, const void* elements, Device& device) {
  auto array = std::make_shared<Array>(type, device);
  device.upload(array->data(), elements, type.bytes());
  return array;
}

std::shared_ptr<Array> Array::zeros(const Type& type, Device& device) {
  auto array = std::make_shared<Array>(type, device);
  device.zero(array->data(), type.bytes());
  return array;
}

std::shared_ptr<Array> Array::copy() const {
  auto array = std::make_shared<Array>(type, device);
  device.copy(array->data(), data(), type.bytes());
  return array;
}

std::shared_ptr<Array> on_device(std::shared_ptr<Array> array, Device& device) {
  if (!array || &array->device == &device) return array;
  return Array::from_host(array->type, array->device.read(array->data(), array->type.bytes()),
                          device);
}

double Array::sum_squares() const { return device.measure({{{data(), type.size}}})[0]; }

Gather::Item decoding(const Type& type, std::byte* from, std::byte* to) {
  const auto rows = size_t(type.shape[0]), columns = size_t(type.shape[1]);
  return {from, to, nullptr, rows, {1, rows, columns}, false, type.storage};
}

std::shared_ptr<Array> decoded(std::shared_ptr<Array> array) {
  if (array->type.storage == Storage::plain) return array;
  auto plain = std::make_shared<Array>(Type(array->type.shape), array->device);
  Gather& command = new_command<Gather>();
  command.items = {decoding(array->type, array->data<std::byte>(), plain->data<std::byte>())};
  array->device.submit(command);
  return plain;
}

}  // namespace plait

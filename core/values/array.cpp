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

double Array::sum_squares() const { return device.measure({{{data(), type.size}}})[0]; }

}  // namespace plait

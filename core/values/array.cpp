#include "values/array.h"

#include "values/factors.h"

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

void Array::set_factors(std::shared_ptr<const Factors> factors) {
  factors_ = std::move(factors);
  is_factored_ = factors_ != nullptr;
}

std::shared_ptr<const Factors> Array::factors() const {
  if (!is_factored_) return nullptr;
  const std::lock_guard lock(forming_);
  return factors_;
}

void Array::form() const {
  const std::lock_guard lock(forming_);
  if (!factors_) return;
  factors_->form(block_.data<float>());
  factors_ = nullptr;
  is_factored_ = false;
}

std::shared_ptr<Array> Array::copy() const {
  auto array = std::make_shared<Array>(type, device);
  device.copy(array->data(), data(), type.bytes());
  array->scale = scale;
  return array;
}

std::shared_ptr<Array> on_device(std::shared_ptr<Array> array, Device& device) {
  if (!array || &array->device == &device) return array;
  return Array::from_host(array->type, array->device.read(array->data(), array->type.bytes()),
                          device);
}

// It has a pool of its own. Were two arrays cut from one chunk, a fork could hand out the rest
// twice.
std::shared_ptr<Array> Array::copy_shared_with_forks() const {
  const Pool::Settings settings{Pool::alignment, Pool::alignment, {}, false, shared_memory()};
  auto array = std::make_shared<Array>(type);
  array->block_ = std::make_shared<Pool>(settings)->allocate(type.bytes());
  array->shared_with_forks = true;
  array->packed.add_view();  // Another process may change it at any time.
  std::copy_n(device.read(data(), type.bytes()), type.bytes(), array->data<std::byte>());
  return array;
}

std::shared_ptr<Array> Array::times(double factor) const {
  auto array = std::make_shared<Array>(type, device);
  multiply(device, data(), array->data(), type.size, factor);
  return array;
}

void multiply(Device& device, const float* from, float* to, size_t count, double factor) {
  static const size_t rule = find_update_rule("sgd");
  device.submit(Update{rule, {.keep = float(factor)}, {from, to, nullptr, {}, count}});
}

double Array::sum_squares() const {
  double total;
  const SumSquares::Item item{data(), type.size, &total};
  device.measure({{&item, 1}});
  return total;
}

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

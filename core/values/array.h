#pragma once

#include <any>

#include "backend/device.h"
#include "values/type.h"

namespace plait {

class Factors;

// Multiplies float32 elements on a device. `to` may be `from`.
void multiply(Device& device, const float* from, float* to, size_t count, double factor);

// Elements that belong to no graph: a constant, a gradient, or one version of a parameter.
class Array {
 public:
  // The elements start as garbage.
  explicit Array(const Type& type, Device& device = host())
      : Array(type, device, device.pool()->allocate(type.bytes())) {}
  Array(const Type& type, Device& device, Block elements)
      : type(type.on(device)), device(device), block_(std::move(elements)) {}
  static std::shared_ptr<Array> from_host(const Type& type, const void* elements,
                                          Device& device = host());
  static std::shared_ptr<Array> zeros(const Type& type, Device& device = host());

  // An address on the array's device.
  template <class T = float>
  T* data() const {
    if (is_factored_.load(std::memory_order_acquire)) [[unlikely]]
      form();
    return block_.data<T>();
  }

  // Leaves the elements to be formed from these when `data` is first called, or with null makes
  // them garbage. Nobody else may hold the array.
  void set_factors(std::shared_ptr<const Factors> factors);
  // Null once the elements have been formed.
  std::shared_ptr<const Factors> factors() const;

  std::shared_ptr<Array> copy() const;
  // A copy in memory that this process goes on sharing with any that it forks.
  std::shared_ptr<Array> copy_shared_with_forks() const;
  std::shared_ptr<Array> times(double factor) const;
  double sum_squares() const;

  const Type type;
  Device& device;
  mutable PackedCopies packed;
  // For a constant: which operation outside any graph made it, and which first used it, or 0. Only
  // those count that a gradient could have passed through.
  uint64_t made_outside = 0;
  std::atomic<uint64_t> first_used_outside{0};
  bool shared_with_forks = false;
  // A table's values are its elements times this, so that weight decay need not pass over them.
  // Only Weights hold an array whose scale is not 1, and only their readers of rows ever see one.
  double scale = 1;
  // For a constant that stands for something that no tensor can hold, such as a CacheUse.
  std::any attachment;

 private:
  void form() const;

  Block block_;
  mutable std::atomic<bool> is_factored_{false};
  mutable std::mutex forming_;  // Guards the factors.
  mutable std::shared_ptr<const Factors> factors_;
};

// The array itself if it is on that device, or null, and otherwise a copy.
std::shared_ptr<Array> on_device(std::shared_ptr<Array> array, Device& device);

// The array itself if its storage is plain, and otherwise its elements as floats.
std::shared_ptr<Array> decoded(std::shared_ptr<Array> array);
// The part of a Gather command that does that.
Gather::Item decoding(const Type& type, std::byte* from, std::byte* to);

}  // namespace plait

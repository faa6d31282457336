#pragma once

#include "backend/device.h"
#include "values/type.h"

namespace plait {

// Elements that belong to no graph: a constant, a gradient, or one version of a parameter.
class Array {
 public:
  // The elements start as garbage.
  explicit Array(const Type& type, Device& device = host())
      : type(type.on(device)), device(device), block_(device.pool()->allocate(type.bytes())) {}
  static std::shared_ptr<Array> from_host(const Type& type, const void* elements,
                                          Device& device = host());
  static std::shared_ptr<Array> zeros(const Type& type, Device& device = host());

  // An address on the array's device.
  template <class T = float>
  T* data() const {
    return block_.data<T>();
  }

  std::shared_ptr<Array> copy() const;
  double sum_squares() const;

  const Type type;
  Device& device;
  mutable PackedCopies packed;
  // Set on a constant that was computed from parameters outside any graph, for a warning.
  bool from_parameters = false;

 private:
  Block block_;
};

// The array itself if it is on that device, or null, and otherwise a copy.
std::shared_ptr<Array> on_device(std::shared_ptr<Array> array, Device& device);

// The array itself if its storage is plain, and otherwise its elements as floats.
std::shared_ptr<Array> decoded(std::shared_ptr<Array> array);
// The part of a Gather command that does that.
Gather::Item decoding(const Type& type, std::byte* from, std::byte* to);

}  // namespace plait

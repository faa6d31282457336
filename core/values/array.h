#pragma once

#include <mutex>

#include "kernels/kernels.h"
#include "memory/pool.h"
#include "values/type.h"

namespace plait {

// Elements that belong to no graph: a constant, a gradient, or one version of a parameter.
class Array {
 public:
  // The elements start as garbage.
  explicit Array(const Type& type) : type(type), block_(default_pool()->allocate(type.bytes())) {}
  static std::shared_ptr<Array> copy_of(const Type& type, const void* elements);
  static std::shared_ptr<Array> zeros(const Type& type);

  template <class T = float>
  T* data() const {
    return block_.data<T>();
  }

  // This array, seen as `matrix`, in the product kernel's layout. Null until it has been asked
  // for often enough to pay for the packing. All threads share the one copy.
  std::shared_ptr<const Block> packed(const Matrix& matrix, bool needed) const;
  // After the elements have changed.
  void forget_packed();

  const Type type;
  // Set on a constant that was computed from parameters outside any graph, for a warning.
  bool from_parameters = false;

 private:
  struct Packing {
    std::shared_ptr<const Block> block;
    size_t inner = 0;
    size_t demand = 0;
  };

  Block block_;
  mutable std::mutex mutex_;
  mutable Packing packings_[2];  // Plain, transposed.
  size_t changes_ = 0;
};

}  // namespace plait

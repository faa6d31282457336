#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace plait {

// Serves small requests from one fixed place, and larger ones from the heap. A vector that only
// grows makes just one small request.
template <class T, size_t inline_count>
struct InlineAllocator {
  using value_type = T;
  template <class Other>
  struct rebind {
    using other = InlineAllocator<Other, inline_count>;
  };
  struct Storage {
    alignas(T) std::byte bytes[inline_count * sizeof(T)];
  };

  T* allocate(size_t count) {
    return count <= inline_count ? reinterpret_cast<T*>(storage)
                                 : std::allocator<T>().allocate(count);
  }
  void deallocate(T* entries, size_t count) {
    if (count > inline_count) std::allocator<T>().deallocate(entries, count);
  }
  bool operator==(const InlineAllocator&) const = default;

  Storage* storage;
};

// A vector that holds its first few entries within itself. A tiny graph's step makes dozens of
// short lists, and would otherwise spend longer in the heap than in its kernels.
template <class T, size_t inline_count = 16, class Allocator = InlineAllocator<T, inline_count>>
class SmallVector : Allocator::Storage, public std::vector<T, Allocator> {
 public:
  SmallVector() : std::vector<T, Allocator>(Allocator{this}) { this->reserve(inline_count); }
  explicit SmallVector(size_t count) : SmallVector() { this->resize(count); }
  SmallVector(const SmallVector&) = delete;
  void swap(SmallVector&) = delete;
  void shrink_to_fit() = delete;
};

}  // namespace plait

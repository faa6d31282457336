// Containers of plain data in the default pool, so that a graph's bookkeeping is counted with
// its values and asks the system for nothing in steady state.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "memory/pool.h"

namespace plait {

template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t count) : block_(default_pool()->allocate(count * sizeof(T))) {}
  Buffer(size_t count, T value) : Buffer(count) { std::fill_n(data(), count, value); }

  T* data() const { return block_.data<T>(); }
  T& operator[](size_t index) const { return data()[index]; }

 private:
  Block block_;
};

// A growing array whose entries never move, and whose memory is proportional to its length.
template <class T>
class Paged {
 public:
  size_t size() const { return size_; }
  T& operator[](size_t index) const { return pages_[index / page_length][index % page_length]; }

  bool has_room(size_t count) const { return size_ + count <= capacity_; }
  // After this, `count` appends cannot fail.
  void reserve_more(size_t count) {
    while (size_ + count > capacity_) {
      pages_.emplace_back(page_length);
      capacity_ += page_length;
    }
  }

  T& append(const T& entry) {
    T& added = (*this)[size_++];
    __builtin_prefetch(reinterpret_cast<char*>(&added) + 512, 1);
    return added = entry;
  }
  void truncate(size_t size) { size_ = size; }

 private:
  static constexpr size_t page_length = 1024;

  std::vector<Buffer<T>> pages_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace plait

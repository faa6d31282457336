#pragma once

#include <unordered_map>
#include <vector>

#include "memory/pool.h"

namespace plait {

// One graph's buffers. Small ones are cut side by side from slabs of the pool, with no lock, and
// a recycled one is the next to be handed out, while it is still in cache.
class Arena {
 public:
  explicit Arena(std::shared_ptr<Pool> pool);

  std::byte* allocate(size_t bytes) {
    if (bytes > largest_small_) return allocate_large(bytes);
    const size_t lines = lines_for(bytes);
    if (lines < recycled_.size() && recycled_[lines]) {
      Recycled* buffer = recycled_[lines];
      recycled_[lines] = buffer->next;
      return reinterpret_cast<std::byte*>(buffer);
    }
    if (lines * Pool::alignment > size_t(end_ - next_) || lines >= recycled_.size()) refill(lines);
    std::byte* buffer = next_;
    next_ += lines * Pool::alignment;
    return buffer;
  }

  void recycle(void* buffer, size_t bytes) noexcept {
    if (bytes > largest_small_) {
      large_.erase(buffer);
    } else {
      Recycled*& first = recycled_[lines_for(bytes)];
      first = std::construct_at(static_cast<Recycled*>(buffer), Recycled{first});
    }
  }

 private:
  struct Recycled {
    Recycled* next;
  };

  static size_t lines_for(size_t bytes) {
    return bytes == 0 ? 1 : (bytes + Pool::alignment - 1) / Pool::alignment;
  }
  std::byte* allocate_large(size_t bytes);
  void refill(size_t lines);

  std::shared_ptr<Pool> pool_;
  size_t largest_slab_;
  size_t largest_small_;
  std::vector<Block> slabs_;
  std::byte* next_ = nullptr;
  std::byte* end_ = nullptr;
  std::vector<Recycled*> recycled_;  // By size in cache lines.
  std::unordered_map<void*, Block> large_;
};

}  // namespace plait

#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "memory/poison.h"
#include "memory/pool.h"

namespace plait {

// One graph's buffers. Small ones are cut side by side from slabs of the pool, with no lock, and
// a recycled one is the next to be handed out, while it is still in cache. Its records lie
// outside the buffers, which may be a device's.
class Arena {
 public:
  explicit Arena(std::shared_ptr<Pool> pool);

  [[gnu::always_inline]] std::byte* allocate(size_t bytes) {
    if (bytes > largest_small_) return allocate_large(bytes);
    const size_t lines = lines_for(bytes);
    if (lines >= list_count_) add_lists(lines);
    if (!recycled_[lines].empty()) {
      std::byte* buffer = recycled_[lines].back();
      recycled_[lines].pop_back();
      ASAN_UNPOISON_MEMORY_REGION(buffer, lines * Pool::alignment);
      return buffer;
    }
    if (lines * Pool::alignment > size_t(end_ - next_)) refill(lines);
    return cut(lines);
  }

  [[gnu::always_inline]] void recycle(void* buffer, size_t bytes) noexcept {
    if (bytes > largest_small_) return recycle_large(buffer);
    const size_t lines = lines_for(bytes);
    ASAN_POISON_MEMORY_REGION(buffer, lines * Pool::alignment);
    std::vector<std::byte*>& list = recycled_[lines];
    // If the list cannot grow, the buffer stays unused until the arena goes.
    if (list.size() == list.capacity() && !grow_list(lines)) return;
    list.push_back(static_cast<std::byte*>(buffer));
  }

  // Gives up a buffer that is a block of its own. For any other, the block is empty.
  Block release(void* buffer) {
    auto entry = large_.extract(buffer);
    return entry ? std::move(entry.mapped()) : Block();
  }

  // Takes every buffer back. It keeps one slab, which is all that a small graph needs.
  void clear() noexcept;

 private:
  static size_t lines_for(size_t bytes) {
    return bytes == 0 ? 1 : (bytes + Pool::alignment - 1) / Pool::alignment;
  }
  std::byte* cut(size_t lines) {
    ASAN_UNPOISON_MEMORY_REGION(next_, lines * Pool::alignment);
    return std::exchange(next_, next_ + lines * Pool::alignment);
  }
  [[gnu::noinline]] std::byte* allocate_large(size_t bytes);
  void recycle_large(void* buffer) noexcept;
  [[gnu::noinline]] void add_lists(size_t lines);
  [[gnu::noinline]] void refill(size_t lines);
  bool grow_list(size_t lines) noexcept;

  std::shared_ptr<Pool> pool_;
  size_t largest_slab_;
  size_t largest_small_;
  std::vector<Block> slabs_;
  std::byte* next_ = nullptr;
  std::byte* end_ = nullptr;
  std::vector<std::vector<std::byte*>> recycled_;  // By size in cache lines.
  size_t list_count_ = 0;                          // Its size, which would take a division.
  std::vector<size_t> sizes_recycled_;             // Those whose lists have been used.
  std::unordered_map<void*, Block> large_;
};

}  // namespace plait

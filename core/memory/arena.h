#pragma once

#include <array>
#include <functional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/list.h"
#include "memory/poison.h"
#include "memory/pool.h"

namespace plait {

// One graph's buffers. Small ones are cut side by side from slabs of the pool, with no lock, and
// a recycled one is the next to be handed out, while it is still in cache. Its records lie
// outside the buffers, which may be a device's.
class Arena {
 public:
  explicit Arena(std::shared_ptr<Pool> pool);

  // Null unless it has such a buffer at hand.
  [[gnu::always_inline]] std::byte* try_allocate(size_t bytes) {
    const size_t lines = lines_for(bytes);
    if (lines >= list_count_) return nullptr;
    List<std::byte*>& list = recycled_[lines];
    if (list.empty()) return lines * Pool::alignment <= size_t(end_ - next_) ? cut(lines) : nullptr;
    std::byte* buffer = list.back();
    list.truncate(list.size() - 1);
    ASAN_UNPOISON_MEMORY_REGION(buffer, lines * Pool::alignment);
    return buffer;
  }
  [[gnu::always_inline]] std::byte* allocate(size_t bytes) {
    std::byte* buffer = try_allocate(bytes);
    return buffer ? buffer : allocate_afresh(bytes);
  }
  // Sets buffer_of(owner) for each owner. Once no recycled buffer is left, they are the rows of one
  // piece of memory, though each can be recycled alone.
  [[gnu::always_inline]] void allocate_each(size_t bytes, auto owners, auto buffer_of) {
    const size_t lines = lines_for(bytes), stride = lines * Pool::alignment;
    for (auto owner = owners.begin(); owner != owners.end();) {
      buffer_of(*owner++) = allocate(bytes);
      if (owner == owners.end() || lines >= list_count_ || !recycled_[lines].empty()) continue;
      const size_t count = std::min<size_t>(owners.end() - owner, (end_ - next_) / stride);
      std::byte* row = cut(count * lines);
      for (const auto end = owner + count; owner != end; row += stride) buffer_of(*owner++) = row;
    }
  }

  // Recycles take_buffer(owner) for each owner.
  [[gnu::always_inline]] void recycle_each(size_t bytes, auto owners, auto take_buffer) noexcept {
    const size_t lines = lines_for(bytes);
    // If the list cannot grow, the buffers stay unused until the arena goes.
    const bool listed = lines < list_count_ && (recycled_[lines].has_room(owners.size()) ||
                                                grow_list(lines, owners.size()));
    if (!listed) [[unlikely]] {
      for (auto owner : owners) recycle_large(take_buffer(owner));
      return;
    }
    std::byte** place = recycled_[lines].extend(owners.size());
    for (auto owner : owners) {
      *place++ = reinterpret_cast<std::byte*>(take_buffer(owner));
      ASAN_POISON_MEMORY_REGION(place[-1], lines * Pool::alignment);
    }
  }
  [[gnu::always_inline]] void recycle(void* buffer, size_t bytes) noexcept {
    recycle_each(bytes, std::array{buffer}, std::identity());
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
    return (bytes + Pool::alignment - 1 + (bytes == 0)) / Pool::alignment;
  }
  std::byte* cut(size_t lines) {
    ASAN_UNPOISON_MEMORY_REGION(next_, lines * Pool::alignment);
    return std::exchange(next_, next_ + lines * Pool::alignment);
  }
  [[gnu::noinline]] std::byte* allocate_afresh(size_t bytes);
  void recycle_large(void* buffer) noexcept;
  bool grow_list(size_t lines, size_t count) noexcept;

  std::shared_ptr<Pool> pool_;
  size_t largest_slab_;
  size_t most_lines_;  // Of a small buffer.
  std::vector<Block> slabs_;
  std::byte* next_ = nullptr;
  std::byte* end_ = nullptr;
  std::vector<List<std::byte*>> recycled_;  // By size in cache lines, for small buffers only.
  size_t list_count_ = 0;                   // Its size, which would take a division.
  std::vector<size_t> sizes_recycled_;      // Those whose lists have been used.
  std::unordered_map<void*, Block> large_;
};

}  // namespace plait

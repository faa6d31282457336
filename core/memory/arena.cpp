#include "memory/arena.h"

#include <algorithm>

namespace plait {
namespace {

constexpr size_t first_slab = 4 << 10;
constexpr size_t largest_slab = 256 << 10;

}  // namespace

// A slab is a small part of a chunk, and a buffer a small part of a slab, so little is left over.
Arena::Arena(std::shared_ptr<Pool> pool)
    : pool_(std::move(pool)),
      largest_slab_(std::min(largest_slab, pool_->settings().max_chunk / 16)),
      most_lines_(largest_slab_ / 16 / Pool::alignment) {}

void Arena::clear() noexcept {
  if (!large_.empty()) large_.clear();
  if (slabs_.empty()) return;
  for (size_t lines : sizes_recycled_) recycled_[lines].clear();
  slabs_.erase(slabs_.begin(), slabs_.end() - 1);
  next_ = slabs_[0].data();
  ASAN_POISON_MEMORY_REGION(next_, end_ - next_);
}

bool Arena::grow_list(size_t lines, size_t count) noexcept try {
  List<std::byte*>& list = recycled_[lines];
  if (!list.data()) sizes_recycled_.push_back(lines);
  list.truncate_at(list.extend(count));
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void Arena::recycle_large(void* buffer) noexcept { large_.erase(buffer); }

std::byte* Arena::allocate_afresh(size_t bytes) {
  const size_t lines = lines_for(bytes);
  if (lines > most_lines_) {
    Block block = pool_->allocate(bytes);
    std::byte* buffer = block.data();
    large_.emplace(buffer, std::move(block));
    return buffer;
  }
  if (lines >= list_count_) {
    recycled_.resize(std::min(std::max<size_t>(lines, 31), most_lines_) + 1);
    list_count_ = recycled_.size();
  }
  if (lines * Pool::alignment > size_t(end_ - next_)) {
    const size_t doubled = slabs_.empty() ? first_slab : 2 * slabs_.back().size();
    slabs_.push_back(
        pool_->allocate(std::max(lines * Pool::alignment, std::min(doubled, largest_slab_))));
    next_ = slabs_.back().data();
    end_ = next_ + slabs_.back().size();
    ASAN_POISON_MEMORY_REGION(next_, end_ - next_);
  }
  return cut(lines);
}

}  // namespace plait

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
      largest_small_(largest_slab_ / 16) {}

void Arena::clear() noexcept {
  if (!large_.empty()) large_.clear();
  if (slabs_.empty()) return;
  for (size_t lines : sizes_recycled_) recycled_[lines].clear();
  slabs_.erase(slabs_.begin(), slabs_.end() - 1);
  next_ = slabs_[0].data();
  ASAN_POISON_MEMORY_REGION(next_, end_ - next_);
}

bool Arena::grow_list(size_t lines) noexcept try {
  std::vector<std::byte*>& list = recycled_[lines];
  if (list.capacity() == 0) sizes_recycled_.push_back(lines);
  list.reserve(std::max<size_t>(2 * list.capacity(), 64));
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void Arena::recycle_large(void* buffer) noexcept { large_.erase(buffer); }

std::byte* Arena::allocate_large(size_t bytes) {
  Block block = pool_->allocate(bytes);
  std::byte* buffer = block.data();
  large_.emplace(buffer, std::move(block));
  return buffer;
}

void Arena::add_lists(size_t lines) {
  recycled_.resize(std::max<size_t>(lines + 1, 32));
  list_count_ = recycled_.size();
}

void Arena::refill(size_t lines) {
  const size_t bytes = lines * Pool::alignment;
  const size_t doubled = slabs_.empty() ? first_slab : 2 * slabs_.back().size();
  slabs_.push_back(pool_->allocate(std::max(bytes, std::min(doubled, largest_slab_))));
  next_ = slabs_.back().data();
  end_ = next_ + slabs_.back().size();
  ASAN_POISON_MEMORY_REGION(next_, end_ - next_);
}

}  // namespace plait

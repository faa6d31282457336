// Sharing a command's items among the blocks of a launch.
#pragma once

#include "backend/commands.h"
#include "backend/cuda/stream.h"

namespace plait::cuda {

static_assert(int(Stored::float32) == int(DType::float32) &&
              int(Stored::int64) == int(DType::int64));
inline Stored stored_as(DType dtype) { return Stored(dtype); }

inline Extents narrowed(AxisExtents extents) {
  return {u32(extents.outer), u32(extents.length), u32(extents.inner)};
}

constexpr size_t enough_threads = 1 << 15;  // To keep a card busy.

// How many threads should share each of `count` sums of `length` terms.
inline u32 lanes_for(size_t count, size_t length) {
  constexpr size_t least_terms = 16;
  u32 lanes = 1;
  while (lanes < threads && 2 * lanes * least_terms <= length && count * lanes < enough_threads)
    lanes *= 2;
  return lanes;
}

inline size_t blocks_for(size_t elements, size_t per_block) {
  return (elements + per_block - 1) / per_block;
}

// The tasks of one launch. They go to the card only if a block's number does not tell its item.
class Tasks {
 public:
  [[gnu::always_inline]] void add(Waves::Chain items, size_t blocks) {
    if (count_ == 0) blocks_each_ = u32(blocks);
    if (!tasks_.empty() || items.first != count_ || items.count != 1 || blocks != blocks_each_) {
      while (tasks_.size() < count_) {
        tasks_.emplace_back(u32(tasks_.size()), 1, u32(tasks_.size()) * blocks_each_);
      }
      tasks_.emplace_back(items.first, items.count, u32(blocks_));
    }
    ++count_, blocks_ += blocks;
  }
  [[gnu::always_inline]] void add(size_t blocks) { add({count_, 1}, blocks); }
  size_t blocks() const { return blocks_; }

  template <class Item>
  Work<Item> stage(Stream& stream, const Item* staged_items) const {
    return {staged_items, tasks_.empty() ? nullptr : stream.stage(tasks_), stream.complaint(),
            count_, blocks_each_};
  }
  template <class Item>
  void launch(Stream& stream, Kernel kernel, const Item* staged_items) const {
    if (blocks_ > 0) stream.launch(kernel, blocks_, stage(stream, staged_items));
  }

 private:
  std::vector<Task> tasks_;
  size_t blocks_ = 0;
  u32 count_ = 0, blocks_each_ = 0;
};

// The items of one command, each with the range that it writes.
template <class Item>
class Launches {
 public:
  explicit Launches(size_t expected = 0) { items_.reserve(expected), blocks_.reserve(expected); }

  // Either every item comes with its write, or none does because none can collide.
  [[gnu::always_inline]] void add(const Item& item, size_t blocks) {
    if (blocks > 0) items_.push_back(item), blocks_.push_back(blocks);
  }
  [[gnu::always_inline]] void add(const Item& item, size_t blocks, const Write& write) {
    add(item, blocks);
    if (blocks > 0) writes_.reserve(items_.capacity()), writes_.push_back(write);
  }

  // One launch, unless some items overlap in part.
  void submit(Stream& stream, Kernel kernel) const {
    if (items_.empty()) return;
    Footprint& footprint = stream.new_footprint();
    if (std::ranges::none_of(writes_, &Write::adds) || footprint.are_apart(writes_)) {
      Tasks tasks;
      for (size_t blocks : blocks_) tasks.add(blocks);
      return tasks.launch(stream, kernel, stream.stage(items_));
    }
    const Waves plan(writes_, footprint);
    std::vector<Item> ordered;
    ordered.reserve(items_.size());
    for (uint32_t at : plan.order) ordered.push_back(items_[at]);
    const Item* staged = stream.stage(ordered);
    for (const auto& wave : plan.waves) {
      Tasks tasks;
      for (Waves::Chain chain : wave) tasks.add(chain, blocks_[plan.order[chain.first]]);
      tasks.launch(stream, kernel, staged);
    }
  }

 private:
  std::vector<Item> items_;
  std::vector<size_t> blocks_;
  std::vector<Write> writes_;
};

}  // namespace plait::cuda

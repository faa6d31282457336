// Cutting a command's items into a task for each block of a launch.
#pragma once

#include "backend/commands.h"
#include "backend/cuda/collisions.h"
#include "backend/cuda/stream.h"

namespace plait::cuda {

static_assert(int(Stored::float32) == int(DType::float32) &&
              int(Stored::int64) == int(DType::int64));
inline Stored stored_as(DType dtype) { return Stored(dtype); }

inline Extents narrowed(AxisExtents extents) {
  return {u32(extents.outer), u32(extents.length), u32(extents.inner)};
}

// How many threads should share each of `count` sums of `length` terms, to keep a card busy.
inline u32 lanes_for(size_t count, size_t length) {
  constexpr size_t least_terms = 16, enough_threads = 1 << 15;
  u32 lanes = 1;
  while (lanes < threads && 2 * lanes * least_terms <= length && count * lanes < enough_threads)
    lanes *= 2;
  return lanes;
}

// How many elements an item has, and how many of them one block takes.
struct Split {
  size_t elements, per_block;
};

inline void add_tasks(std::vector<Task>& tasks, Waves::Chain items, Split split) {
  for (size_t first = 0; first < split.elements; first += split.per_block) {
    tasks.push_back({items.first, items.count, u32(first)});
  }
}

// The items of one command, each with the range that it writes.
template <class Item>
class Launches {
 public:
  void add(const Item& item, Split split, Write write = {nullptr, 0, false}) {
    if (split.elements == 0) return;
    items_.push_back(item);
    splits_.push_back(split);
    writes_.push_back(write);
  }

  // One launch, unless some items overlap in part.
  void submit(Stream& stream, Kernel kernel) const {
    const Waves plan(writes_);
    std::vector<Item> ordered;
    for (uint32_t at : plan.order) ordered.push_back(items_[at]);
    const Item* staged = stream.stage(ordered);
    for (const auto& wave : plan.waves) {
      std::vector<Task> tasks;
      for (Waves::Chain chain : wave) add_tasks(tasks, chain, splits_[plan.order[chain.first]]);
      stream.launch(kernel, staged, tasks);
    }
  }

 private:
  std::vector<Item> items_;
  std::vector<Split> splits_;
  std::vector<Write> writes_;
};

}  // namespace plait::cuda

#include "backend/cuda/additions.h"

#include <cstdlib>

namespace plait::cuda {
namespace {

Copy::Block transposed(Copy::Block block) {
  std::swap(block.rows, block.width);
  std::swap(block.from_strides.row, block.from_strides.element);
  std::swap(block.to_strides.row, block.to_strides.element);
  return block;
}

// As the gradient of a convolution's windows does.
bool overlaps_itself(const Copy::Block& block) {
  const int64_t row = std::abs(block.to_strides.row), step = std::abs(block.to_strides.element);
  return block.add && block.rows > 1 && block.width > 1 && row < step * block.width &&
         step < row * block.rows;
}

}  // namespace

void Additions::add(const Copy::Block& block) {
  if (block.rows == 0 || block.width == 0) return;
  const auto [from_row, from_step] = block.from_strides;
  const auto [to_row, to_step] = block.to_strides;
  const bool sums_rows = to_row == 0 && block.rows > 1,
             sums_columns = to_step == 0 && block.width > 1;
  if ((sums_rows && sums_columns) || overlaps_itself(block)) {
    if (block.rows > block.width) return add(transposed(block));
    Copy::Block row = block;
    row.rows = 1;
    for (u32 at = 0; at < block.rows; ++at) {
      add(row);
      row.from += from_row * int64_t(sizeof(float)), row.to += to_row * int64_t(sizeof(float));
    }
  } else if (sums_columns) {
    add(transposed(block));
  } else {
    add_destination(block.to, sums_rows ? 1 : block.rows, block.width, block.to_strides, block.add);
    add_addend({block.from, from_row, from_step, from_row, sums_rows ? block.rows : 1});
  }
}

void Additions::add_run(const float* from, Destination to, size_t count) {
  add_destination(to.data, 1, u32(count), {0, 1}, !to.overwrite);
  add_addend({from, 0, 1, 0, 1});
}

void Additions::add_destination(void* to, u32 rows, u32 width, Copy::Strides strides, bool adds) {
  const int64_t row_stride = rows > 1 ? strides.row : 0, step = width > 1 ? strides.element : 0;
  entries_.push_back({{to, nullptr, row_stride, step, rows, width, 0, 1, stored_as(dtype_), adds},
                      addends_.size()});
  const auto item = int64_t(item_size(dtype_));
  const int64_t down = row_stride * (rows - 1), across = step * (width - 1);
  const int64_t lowest = std::min<int64_t>(down, 0) + std::min<int64_t>(across, 0);
  const int64_t reach = rows == 0 || width == 0 ? 0 : std::abs(down) + std::abs(across) + 1;
  writes_.push_back({static_cast<std::byte*>(to) + lowest * item,
                     size_t(reach * item),
                     adds,
                     {rows, width, row_stride, step}});
}

void Additions::add_addend(const Addend& addend) {
  addends_.push_back(addend);
  ++entries_.back().item.count;
}

void Additions::submit(Stream& stream) const {
  if (entries_.empty()) return;
  const Waves plan(writes_);
  std::vector<Addend> addends;
  std::vector<size_t> starts;  // Of each entry's addends, in the plan's order.
  for (uint32_t at : plan.order) {
    starts.push_back(addends.size());
    const auto first = addends_.begin() + entries_[at].first_addend;
    addends.insert(addends.end(), first, first + entries_[at].item.count);
  }
  starts.push_back(addends.size());
  const Addend* staged = stream.stage(addends);
  for (const auto& wave : plan.waves) {
    std::vector<SumItem> items;
    std::vector<Task> tasks;
    for (const auto [first, count] : wave) {
      SumItem& item = items.emplace_back(entries_[plan.order[first]].item);
      item.addends = staged + starts[first];
      item.count = u32(starts[first + count] - starts[first]);
      size_t terms = 0;
      for (size_t at = 0; at < item.count; ++at) terms += addends[starts[first] + at].repeats;
      const size_t size = size_t(item.rows) * item.width;
      item.lanes = lanes_for(size, terms);
      add_tasks(tasks, {u32(items.size() - 1), 1},
                {size, item.lanes == 1 ? block_span : threads / item.lanes});
    }
    stream.launch(stream.context.kernels.sum, stream.stage(items), tasks);
  }
}

}  // namespace plait::cuda

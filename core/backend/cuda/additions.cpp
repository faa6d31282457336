#include "backend/cuda/additions.h"

#include <cstdlib>
#include <utility>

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

Additions::Additions(CudaDevice::Turn& turn, size_t expected, DType dtype)
    : turn_(turn), dtype_(dtype) {
  entries_.reserve(expected), addends_.reserve(expected), writes_.reserve(expected);
}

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

SumItem& Additions::add_destination(void* to, u32 rows, u32 width, Copy::Strides strides,
                                    bool adds) {
  const int64_t row_stride = rows > 1 ? strides.row : 0, step = width > 1 ? strides.element : 0;
  entries_.push_back(
      {{to, nullptr, row_stride, step, rows, width, 0, 0, 1, stored_as(dtype_), adds},
       addends_.size()});
  const auto item = int64_t(item_size(dtype_));
  const int64_t down = row_stride * (rows - 1), across = step * (width - 1);
  const int64_t lowest = std::min<int64_t>(down, 0) + std::min<int64_t>(across, 0);
  const int64_t reach = rows == 0 || width == 0 ? 0 : std::abs(down) + std::abs(across) + 1;
  writes_.push_back({static_cast<std::byte*>(to) + lowest * item,
                     size_t(reach * item),
                     adds,
                     {rows, width, row_stride, step}});
  return entries_.back().item;
}

void Additions::add_addend(const Addend& addend) {
  constexpr u32 most_terms = 64 * threads, terms_per_part = 16 * threads;
  if (addend.repeats == 0) return;
  SumItem& item = entries_.back().item;
  if (addend.repeats <= most_terms || item.rows > 1 || item.width >= enough_threads / threads) {
    addends_.push_back(addend);
    ++item.count;
    return;
  }
  // An earlier launch deals the terms out among many partial sums.
  const u32 parts = addend.repeats / terms_per_part, rest = addend.repeats % parts;
  const i64 stride = addend.repeat_stride;
  float* sums = turn_.scratch(size_t(parts) * item.width);
  if (!first_parts_) first_parts_ = std::make_unique<Additions>(turn_);
  first_parts_->add_destination(sums, parts, item.width, {item.width, 1}, false);
  first_parts_->add_addend(
      {addend.from, stride, addend.step, stride * parts, addend.repeats / parts});
  add_addend({sums, 0, 1, item.width, parts});
  add_addend({static_cast<const float*>(addend.from) + (addend.repeats - rest) * stride, 0,
              addend.step, stride, rest});
}

void Additions::add_row(const float* from) {
  const SumItem& item = entries_.back().item;
  if (item.count > 0) {
    Addend& last = addends_.back();
    if (from == static_cast<const float*>(last.from) + size_t(last.repeats) * item.width) {
      ++last.repeats;
      return;
    }
  }
  add_addend({from, 0, 1, item.width, 1});
}

void Additions::submit() const {
  if (entries_.empty()) return;
  if (first_parts_) first_parts_->submit();
  Stream& stream = turn_.stream;
  const Waves plan(writes_);
  for (const auto& wave : plan.waves) {
    std::vector<SumItem> items;
    std::vector<Addend> addends;
    items.reserve(wave.size()), addends.reserve(addends_.size() / plan.waves.size());
    Tasks tasks;
    for (const auto [first, count] : wave) {
      SumItem& item = items.emplace_back(entries_[plan.order[first]].item);
      item.count = 0;
      for (uint32_t at : std::span(plan.order).subspan(first, count)) {
        const Entry& entry = entries_[at];
        for (const Addend& addend :
             std::span(addends_).subspan(entry.first_addend, entry.item.count)) {
          addends.emplace_back(addend).first_term = item.terms;
          ++item.count, item.terms += addend.repeats;
        }
      }
      const size_t size = size_t(item.rows) * item.width;
      item.lanes = lanes_for(size, item.terms);
      tasks.add({u32(items.size() - 1), 1}, item.lanes == 1
                                                ? blocks_for(size, block_span)
                                                : blocks_for(size * item.lanes, threads));
    }
    const Addend* staged = stream.stage(addends);
    for (SumItem& item : items) item.addends = std::exchange(staged, staged + item.count);
    tasks.launch(stream, stream.context.kernels.sum, stream.stage(items));
  }
}

}  // namespace plait::cuda

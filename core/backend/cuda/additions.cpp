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

// Only floats are added to, so only they can collide.
constexpr auto written_by = [](const SumItem& item) -> Write {
  const i64 down = item.row_stride * (item.rows - 1), across = item.step * (item.width - 1);
  const i64 lowest = std::min<i64>(down, 0) + std::min<i64>(across, 0);
  const i64 reach = item.rows == 0 || item.width == 0 ? 0 : std::abs(down) + std::abs(across) + 1;
  return {static_cast<float*>(item.to) + lowest,
          reach * sizeof(float),
          item.add,
          {item.rows, item.width, item.row_stride, item.step}};
};

}  // namespace

Additions::Additions(CudaDevice::Turn& turn, size_t expected, DType dtype)
    : turn_(turn), dtype_(dtype) {
  items_.reserve(expected), addends_.reserve(expected);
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

// An earlier launch deals the terms out among many partial sums.
void Additions::add_long_addend(Addend addend) {
  constexpr u32 terms_per_part = 16 * threads;
  const u32 width = items_.back().width;
  const u32 parts = std::min(addend.repeats / terms_per_part, most_terms),
            rest = addend.repeats % parts;
  const i64 stride = addend.repeat_stride;
  float* sums = turn_.scratch(size_t(parts) * width);
  if (!first_parts_) first_parts_ = std::make_unique<Additions>(turn_);
  first_parts_->add_destination(sums, parts, width, {width, 1}, false);
  first_parts_->add_addend(
      {addend.from, stride, addend.step, stride * parts, addend.repeats / parts});
  add_addend({sums, 0, 1, width, parts});
  add_addend({static_cast<const float*>(addend.from) + (addend.repeats - rest) * stride, 0,
              addend.step, stride, rest});
}

void Additions::add_row(const float* from) {
  SumItem& item = items_.back();
  if (item.count > 0) {
    Addend& last = addends_.back();
    if (from == static_cast<const float*>(last.from) + size_t(last.repeats) * item.width) {
      ++last.repeats, ++item.terms;
      return;
    }
  }
  add_addend({from, 0, 1, item.width, 1});
}

void Additions::launch(std::vector<SumItem>& items, const Addend* staged_addends) const {
  Tasks tasks;
  for (SumItem& item : items) {
    const size_t size = size_t(item.rows) * item.width, lanes = lanes_for(size, item.terms);
    item.lanes = lanes;
    tasks.add(lanes == 1 ? blocks_for(size, block_span) : blocks_for(size * lanes, threads));
  }
  Stream& stream = turn_.stream;
  stream.launch(stream.context.kernels.sum, tasks.blocks(),
                SumWork{tasks.stage(stream, stream.stage(items)), staged_addends});
}

void Additions::submit() {
  if (items_.empty()) return;
  if (first_parts_) first_parts_->submit();
  Footprint& footprint = turn_.stream.new_footprint();
  if (!any_adds_ || footprint.are_apart(items_, written_by))
    return launch(items_, turn_.stream.stage(addends_));

  std::vector<Write> writes;
  writes.reserve(items_.size());
  for (const SumItem& item : items_) {
    const Write write = written_by(item);
    writes.push_back(write);
  }
  const Waves plan(writes, footprint);
  for (const auto& wave : plan.waves) {
    std::vector<SumItem> items;
    std::vector<Addend> addends;
    items.reserve(wave.size()), addends.reserve(addends_.size() / plan.waves.size());
    for (const auto [first, count] : wave) {
      SumItem& item = items.emplace_back(items_[plan.order[first]]);
      item.first_addend = u32(addends.size()), item.count = item.terms = 0;
      for (uint32_t at : std::span(plan.order).subspan(first, count)) {
        const SumItem& part = items_[at];
        for (const Addend& addend : std::span(addends_).subspan(part.first_addend, part.count)) {
          addends.emplace_back(addend).first_term += item.terms;
        }
        item.count += part.count, item.terms += part.terms;
      }
    }
    launch(items, turn_.stream.stage(addends));
  }
}

}  // namespace plait::cuda

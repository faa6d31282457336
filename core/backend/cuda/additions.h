#pragma once

#include "backend/cuda/device.h"

namespace plait::cuda {

// Copies and sums, for the `sum` kernel. All that goes to one place becomes one sum, in order.
// Commands whose entries collide write them to scratch memory, and then finish with this.
class Additions {
 public:
  explicit Additions(CudaDevice::Turn& turn, size_t expected = 0, DType dtype = DType::float32);

  void add(const Copy::Block& block);
  // A destination of distinct elements. The addends that follow are its own.
  [[gnu::always_inline]] SumItem& add_destination(void* to, u32 rows, u32 width,
                                                  Copy::Strides strides, bool adds) {
    any_adds_ |= adds;
    SumItem& item = items_.emplace_back();
    item.to = to, item.rows = rows, item.width = width;
    item.row_stride = rows > 1 ? strides.row : 0, item.step = width > 1 ? strides.element : 0;
    item.first_addend = u32(addends_.size()), item.stored = stored_as(dtype_), item.add = adds;
    return item;
  }
  [[gnu::always_inline]] void add_addend(Addend addend) {
    SumItem& item = items_.back();
    if (addend.repeats == 0) return;
    if (addend.repeats > most_terms && item.rows == 1 && item.width < enough_threads / threads)
      return add_long_addend(addend);
    addend.first_term = item.terms;
    addends_.emplace_back() = addend;
    ++item.count, item.terms += addend.repeats;
  }
  // For a destination of one row. Rows that follow each other in memory become one addend.
  void add_row(const float* from);

  void submit();

 private:
  static constexpr u32 most_terms = 64 * threads;  // For one block to sum.

  void add_long_addend(Addend addend);
  void launch(std::vector<SumItem>& items, const Addend* staged_addends) const;

  CudaDevice::Turn& turn_;
  DType dtype_;
  std::unique_ptr<Additions> first_parts_;  // Of sums that are too long for one block.
  std::vector<SumItem> items_;
  std::vector<Addend> addends_;
  bool any_adds_ = false;
};

}  // namespace plait::cuda

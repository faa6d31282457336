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
  SumItem& add_destination(void* to, u32 rows, u32 width, Copy::Strides strides, bool adds);
  void add_addend(const Addend& addend);
  // For a destination of one row. Rows that follow each other in memory become one addend.
  void add_row(const float* from);

  void submit() const;

 private:
  struct Entry {
    SumItem item;
    size_t first_addend;
  };

  CudaDevice::Turn& turn_;
  DType dtype_;
  std::unique_ptr<Additions> first_parts_;  // Of sums that are too long for one block.
  std::vector<Entry> entries_;
  std::vector<Addend> addends_;
  std::vector<Write> writes_;
};

}  // namespace plait::cuda

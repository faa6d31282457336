#pragma once

#include "backend/cuda/tasks.h"

namespace plait::cuda {

// Copies and sums, for the `sum` kernel. All that goes to one place becomes one sum, in order.
// Commands whose entries collide write them to scratch memory, and then finish with this.
class Additions {
 public:
  explicit Additions(DType dtype = DType::float32) : dtype_(dtype) {}

  void add(const Copy::Block& block);
  void add_run(const float* from, Destination to, size_t count);
  // A destination of distinct elements. The addends that follow are its own.
  void add_destination(void* to, u32 rows, u32 width, Copy::Strides strides, bool adds);
  void add_addend(const Addend& addend);

  void submit(Stream& stream) const;

 private:
  struct Entry {
    SumItem item;
    size_t first_addend;
  };

  DType dtype_;
  std::vector<Entry> entries_;
  std::vector<Addend> addends_;
  std::vector<Write> writes_;
};

}  // namespace plait::cuda

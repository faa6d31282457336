// The loops of the Attention command. `kernels.cpp` is built once for each instruction set, under
// the rules that `cpu/kernels/kernels.h` gives.
#pragma once

#include "backend/attention.h"

namespace plait {

struct AttentionKernels {
  // A panel is this many of a head's rows, each of which is one query of one head of its group.
  static constexpr size_t panel_rows = 48;
  // The softmax takes in keys by chunks, which begin at multiples of this.
  static constexpr size_t chunk_keys = 512;

  void (*append)(const Attention::Head& head, float* scratch);
  // Does every `step`th panel from `first` on. It fetches the pages of `next`, if there is one.
  void (*attend)(const Attention::Head& head, size_t first, size_t step,
                 const Attention::Head* next, float* scratch);
  size_t (*scratch_floats)(const PageLayout& layout);
};

}  // namespace plait

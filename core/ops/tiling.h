// Broadcasting, and cutting strided arrays into the two-dimensional blocks that commands take.
#pragma once

#include "backend/commands.h"
#include "values/type.h"

namespace plait {

using Strides = std::array<int64_t, Shape::max_rank>;

// The shape that `a` and `b` both stretch to. The shorter is padded with ones: in front, which is
// NumPy's rule, or with `batch_first` after its first axis.
Shape broadcast(const Shape& a, const Shape& b, bool batch_first = false);
// How to step through an array of `shape` as though it had the shape `stretched`.
Strides broadcast_strides(const Shape& shape, const Shape& stretched, bool batch_first = false);

inline AxisExtents extents_around(const Shape& shape, size_t axis) {
  return {shape.first(axis).size(), size_t(shape[axis]), shape.from(axis + 1).size()};
}

// Covers several arrays of one shape, each with strides of its own, with as few blocks as it can.
class Tiling {
 public:
  static constexpr size_t most_arrays = 13;
  using Offsets = std::array<int64_t, most_arrays>;
  struct Axis {
    int64_t length = 1;
    Offsets strides{};
  };

  Tiling(const Shape& shape, std::span<const Strides> arrays);

  // Calls visit(offsets) with each block's start in each array.
  [[gnu::always_inline]] void for_each_block(auto visit) const {
    if (outer_.empty()) return visit(starts);
    for (const Offsets& offsets : all_starts()) visit(offsets);
  }

  std::vector<Offsets> all_starts() const;

  bool is_one_block() const { return outer_.empty(); }
  bool is_one_run() const { return rows.length == 1; }
  // Adds the blocks of a copy from one of the arrays to another.
  void add_copy(Copy& copy, const void* from, size_t from_array, void* to, size_t to_array,
                bool add) const;

  Axis columns, rows;
  Offsets starts{};  // Of the first block.

 private:
  std::vector<Axis> outer_;
};

}  // namespace plait

// Broadcasting, and visiting strided arrays in runs that are as long as possible.
#pragma once

#include "graph/primitive.h"

namespace plait {

using Strides = std::array<int64_t, Shape::max_rank>;

// The shape that all of `shapes` stretch to. A shorter one is padded with ones after its first
// `kept` axes: 0 is NumPy's rule, and 1 leaves a batch axis in front.
Shape broadcast(std::span<const Shape> shapes, size_t kept = 0);
// How to step through an array of `shape` as though it had the shape `stretched`.
Strides broadcast_strides(const Shape& shape, const Shape& stretched, size_t kept = 0);

// Walks a dense array, together with `count` strided ones.
template <size_t count>
class Walk {
 public:
  using Offsets = std::array<int64_t, count>;

  Walk(const Shape& shape, const std::array<Strides, count>& strides) : size_(shape.size()) {
    for (size_t axis = shape.rank(); axis-- > 0;) {
      if (shape[axis] == 1) continue;
      Axis next{shape[axis], {}};
      for (size_t k = 0; k < count; ++k) next.strides[k] = strides[k][axis];
      if (rank_ > 0 && axes_[rank_ - 1].leads_to(next)) {
        axes_[rank_ - 1].length *= next.length;
      } else {
        axes_[rank_++] = next;
      }
    }
    if (rank_ == 0) axes_[rank_++] = {1, {}};
  }

  size_t run_length() const { return size_t(axes_[0].length); }
  // Between the neighbouring elements of a run, in strided array `k`.
  int64_t step(size_t k) const { return axes_[0].strides[k]; }
  bool is_one_run() const { return rank_ == 1; }

  // Calls visit(dense offset, strided offsets) at the start of each run.
  template <class Visit>
  void for_each_run(Visit visit) const {
    if (is_one_run() && size_ > 0) return visit(size_t{0}, Offsets{});
    for_each_of_many_runs(visit);
  }

  template <class Visit>
  [[gnu::noinline]] void for_each_of_many_runs(Visit visit) const {
    Offsets offsets{};
    std::array<int64_t, Shape::max_rank> position{};
    for (size_t dense = 0; dense < size_; dense += run_length()) {
      visit(dense, offsets);
      for (size_t axis = 1; axis < rank_; ++axis) {
        const bool wraps = ++position[axis] == axes_[axis].length;
        const int64_t moved = wraps ? 1 - axes_[axis].length : 1;
        for (size_t k = 0; k < count; ++k) offsets[k] += moved * axes_[axis].strides[k];
        if (!wraps) break;
        position[axis] = 0;
      }
    }
  }

  // Calls visit(dense offset, strided offsets) for each element.
  template <class Visit>
  void for_each_element(Visit visit) const {
    for_each_run([&](size_t dense, Offsets offsets) {
      for (size_t end = dense + run_length(); dense < end; ++dense) {
        visit(dense, offsets);
        for (size_t k = 0; k < count; ++k) offsets[k] += step(k);
      }
    });
  }

 private:
  struct Axis {
    int64_t length;
    Offsets strides;

    bool leads_to(const Axis& outer) const {
      for (size_t k = 0; k < count; ++k) {
        if (outer.strides[k] != strides[k] * length) return false;
      }
      return true;
    }
  };

  size_t size_;
  std::array<Axis, Shape::max_rank> axes_{};  // Innermost first.
  size_t rank_ = 0;
};

// The shape rule of an elementwise primitive. Its one attribute is `kept`, and its plan a Walk.
template <size_t count>
Shape plan_broadcast(Signature& signature) {
  signature.expect(count, count, 1);
  const size_t kept = signature.attributes[0] != 0;
  std::array<Shape, count> shapes;
  for (size_t slot = 0; slot < count; ++slot) shapes[slot] = signature.shape(slot);
  const Shape result = broadcast(shapes, kept);
  std::array<Strides, count> strides;
  for (size_t slot = 0; slot < count; ++slot) {
    strides[slot] = broadcast_strides(shapes[slot], result, kept);
  }
  signature.set_plan(Walk<count>(result, strides));
  return result;
}

// An array seen as outer x length x inner, around one of its axes.
struct AroundAxis {
  AroundAxis(const Shape& shape, size_t axis)
      : outer(shape.first(axis).size()), length(shape[axis]), inner(shape.from(axis + 1).size()) {}

  size_t outer, length, inner;
};

}  // namespace plait

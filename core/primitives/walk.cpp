#include "primitives/walk.h"

#include "base/error.h"

namespace plait {
namespace {

Shape padded(const Shape& shape, size_t rank, size_t kept) {
  if (shape.rank() == rank) return shape;
  kept = std::min(kept, shape.rank());
  const Shape ones{1, 1, 1, 1, 1, 1, 1, 1};
  return shape.first(kept) + ones.first(rank - shape.rank()) + shape.from(kept);
}

[[noreturn]] void mismatch(std::span<const Shape> shapes) {
  std::ostringstream listed;
  for (const Shape& shape : shapes) listed << (&shape == shapes.data() ? "" : " and ") << shape;
  fail(Fault::value, "expected shapes that broadcast together, got ", listed.str());
}

}  // namespace

Shape broadcast(std::span<const Shape> shapes, size_t kept) {
  size_t rank = 0;
  for (const Shape& shape : shapes) rank = std::max(rank, shape.rank());
  std::array<int64_t, Shape::max_rank> lengths;
  lengths.fill(1);
  for (const Shape& shape : shapes) {
    const Shape full = padded(shape, rank, kept);
    for (size_t axis = 0; axis < rank; ++axis) {
      if (lengths[axis] == 1) lengths[axis] = full[axis];
      if (full[axis] != 1 && full[axis] != lengths[axis]) mismatch(shapes);
    }
  }
  return Shape(std::span(lengths.data(), rank));
}

Strides broadcast_strides(const Shape& shape, const Shape& stretched, size_t kept) {
  const Shape full = padded(shape, stretched.rank(), kept);
  Strides strides{};
  int64_t stride = 1;
  for (size_t axis = full.rank(); axis-- > 0;) {
    strides[axis] = full[axis] == 1 ? 0 : stride;
    stride *= full[axis];
  }
  return strides;
}

}  // namespace plait

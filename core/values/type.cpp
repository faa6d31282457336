#include "values/type.h"

#include "backend/narrow_matrix.h"
#include "base/error.h"

namespace plait {
namespace {

void check_rank(size_t rank) {
  if (rank > Shape::max_rank) {
    fail(Fault::value, "expected at most ", Shape::max_rank, " axes, got ", rank);
  }
}

}  // namespace

Shape::Shape(std::span<const int64_t> lengths) : rank_(lengths.size()) {
  check_rank(rank_);
  std::ranges::copy(lengths, lengths_.begin());
}

Shape Shape::operator+(const Shape& more) const {
  check_rank(rank_ + more.rank_);
  Shape joined = *this;
  for (int64_t length : more) joined.lengths_[joined.rank_++] = length;
  return joined;
}

size_t Shape::size() const {
  size_t extent = 1;  // Leaves out zeros, so that no part of an empty shape overflows either.
  bool empty = false;
  for (int64_t length : *this) {
    if (length < 0) fail(Fault::value, "expected lengths of zero or more, got shape ", *this);
    empty = empty || length == 0;
    if (length > 0 && (__builtin_mul_overflow(extent, length, &extent) || extent > max_size)) {
      fail(Fault::value, "expected at most ", max_size, " elements, got shape ", *this);
    }
  }
  return empty ? 0 : extent;
}

size_t Shape::axis(int64_t given, size_t extra) const {
  const auto count = int64_t(rank_ + extra);
  if (count == 0) fail(Fault::value, "expected a tensor with at least one axis, got shape ()");
  if (given < -count || given >= count) {
    fail(Fault::value, "expected an axis from ", -count, " to ", count - 1, " for shape ", *this,
         ", got ", given);
  }
  return size_t(given < 0 ? given + count : given);
}

size_t Type::narrow_bytes() const { return NarrowMatrix::bytes(storage, shape[0], shape[1]); }

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '(';
  for (size_t axis = 0; axis < shape.rank(); ++axis) out << (axis ? ", " : "") << shape[axis];
  return out << (shape.rank() == 1 ? ",)" : ")");
}

}  // namespace plait

#include "ops/tiling.h"

#include "base/error.h"

namespace plait {
namespace {

// The length along `axis` of a shape that is padded to `rank` axes.
int64_t padded_length(const Shape& shape, size_t rank, bool batch_first, size_t axis) {
  const size_t kept = batch_first && shape.rank() > 0, padding = rank - shape.rank();
  return axis < kept ? shape[axis] : axis < kept + padding ? 1 : shape[axis - padding];
}

}  // namespace

Shape broadcast(const Shape& a, const Shape& b, bool batch_first) {
  const size_t rank = std::max(a.rank(), b.rank());
  std::array<int64_t, Shape::max_rank> lengths;
  for (size_t axis = 0; axis < rank; ++axis) {
    const int64_t first = padded_length(a, rank, batch_first, axis);
    const int64_t second = padded_length(b, rank, batch_first, axis);
    if (first != second && first != 1 && second != 1) {
      fail(Fault::value, "expected shapes that broadcast together, got ", a, " and ", b);
    }
    lengths[axis] = first == 1 ? second : first;
  }
  return Shape(std::span(lengths.data(), rank));
}

Strides broadcast_strides(const Shape& shape, const Shape& stretched, bool batch_first) {
  Strides strides{};
  int64_t stride = 1;
  for (size_t axis = stretched.rank(); axis-- > 0;) {
    const int64_t length = padded_length(shape, stretched.rank(), batch_first, axis);
    strides[axis] = length == 1 ? 0 : stride;
    stride *= length;
  }
  return strides;
}

Tiling::Tiling(const Shape& shape, std::span<const Strides> arrays) {
  if (shape.size() == 0) {
    columns.length = 0;
    return;
  }
  Axis* last = nullptr;
  for (size_t axis = shape.rank(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    bool continues_last = last != nullptr;
    for (size_t k = 0; k < arrays.size() && continues_last; ++k) {
      continues_last = arrays[k][axis] == last->strides[k] * last->length;
    }
    if (!continues_last) {
      last = !last ? &columns : last == &columns ? &rows : &outer_.emplace_back();
      for (size_t k = 0; k < arrays.size(); ++k) last->strides[k] = arrays[k][axis];
    }
    last->length *= shape[axis];
  }
  // The longest axis makes the rows, so that the blocks are few.
  for (Axis& axis : outer_) {
    if (axis.length > rows.length) std::swap(axis, rows);
  }
  // But if an array's neighbours lie along some other axis, that one makes a block a transpose.
  constexpr int64_t smallest_transpose = 64;
  for (Axis& axis : outer_) {
    for (size_t k = 0; k < arrays.size(); ++k) {
      if (columns.strides[k] > 1 && axis.strides[k] == 1 &&
          axis.length * columns.length >= smallest_transpose) {
        std::swap(axis, rows);
      }
    }
  }
}

std::vector<Tiling::Offsets> Tiling::all_starts() const {
  std::vector<Offsets> all{starts};
  for (const Axis& axis : outer_) {
    const size_t count = all.size();
    for (size_t at = count; at < count * axis.length; ++at) {
      Offsets next = all[at - count];
      for (size_t k = 0; k < most_arrays; ++k) next[k] += axis.strides[k];
      all.push_back(next);
    }
  }
  return all;
}

void Tiling::add_copy(Copy& copy, const void* from, size_t from_array, void* to, size_t to_array,
                      bool add) const {
  const auto item = int64_t(item_size(copy.dtype));
  const auto strides = [&](size_t array) {
    return Copy::Strides{rows.strides[array], columns.strides[array]};
  };
  for_each_block([&](const Offsets& offsets) {
    copy.blocks.push_back({static_cast<const std::byte*>(from) + offsets[from_array] * item,
                           static_cast<std::byte*>(to) + offsets[to_array] * item,
                           uint32_t(rows.length), uint32_t(columns.length), strides(from_array),
                           strides(to_array), add});
  });
}

}  // namespace plait

#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <ostream>
#include <span>

#include "backend/commands.h"

namespace plait {

class Device;

class Shape {
 public:
  static constexpr size_t max_rank = 8;
  static constexpr size_t max_size = UINT32_MAX;

  Shape() = default;
  Shape(std::initializer_list<int64_t> lengths)
      : Shape(std::span(lengths.begin(), lengths.end())) {}
  explicit Shape(std::span<const int64_t> lengths);

  size_t rank() const { return rank_; }
  int64_t operator[](size_t axis) const { return lengths_[axis]; }
  int64_t back() const { return lengths_[rank_ - 1]; }
  const int64_t* begin() const { return lengths_.data(); }
  const int64_t* end() const { return begin() + rank_; }

  Shape first(size_t count) const { return Shape({begin(), count}); }
  Shape from(size_t axis) const { return Shape({begin() + axis, end()}); }
  Shape operator+(const Shape& more) const;
  bool operator==(const Shape& other) const { return std::ranges::equal(*this, other); }

  // The number of elements. Throws if a length is negative or there are too many.
  size_t size() const;
  // Checks an axis that may count from the end, among `extra` more than this shape has.
  size_t axis(int64_t given, size_t extra = 0) const;

 private:
  std::array<int64_t, max_rank> lengths_{};
  size_t rank_ = 0;
};

std::ostream& operator<<(std::ostream& out, const Shape& shape);

struct Type {
  Type(const Shape& shape, DType dtype = DType::float32, Storage storage = Storage::plain)
      : size(shape.size()), dtype(dtype), storage(storage), shape(shape) {}

  Type on(Device& other) const {
    Type moved = *this;
    moved.device = &other;
    return moved;
  }
  size_t bytes() const {
    return storage == Storage::plain ? size * item_size(dtype) : narrow_bytes();
  }
  bool operator==(const Type& other) const {
    return dtype == other.dtype && storage == other.storage && shape == other.shape;
  }

  size_t size;
  uint32_t id = 0;  // Among the types that one tape has interned.
  DType dtype;
  Storage storage;  // Only a parameter's may be other than plain.
  Shape shape;
  // Set in the type of an Array, and in those of a tape. `==` ignores it.
  Device* device = nullptr;

 private:
  size_t narrow_bytes() const;
};

}  // namespace plait

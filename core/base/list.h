#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#include <span>

namespace plait {

// A vector of plain data whose new entries start as garbage, so that a loop can make room for all
// of them at once and then fill them through a pointer.
template <class T>
class List : public std::span<T> {
 public:
  List() = default;
  List(const List& other) : std::span<T>() { std::ranges::copy(other, extend(other.size())); }
  List(List&& other) noexcept { swap(other); }
  List& operator=(List other) noexcept { return swap(other), *this; }
  ~List() { operator delete(this->data()); }

  bool has_room(size_t count) const { return count <= capacity_ - this->size(); }
  // Gives the first of the new entries.
  [[gnu::always_inline]] T* extend(size_t count) {
    if (!has_room(count)) [[unlikely]]
      grow(count);
    truncate(this->size() + count);
    return this->data() + this->size() - count;
  }
  [[gnu::always_inline]] void push_back(const T& entry) { *extend(1) = entry; }
  void append(std::initializer_list<T> more) { std::ranges::copy(more, extend(more.size())); }
  void truncate(size_t size) { entries() = {this->data(), size}; }
  void truncate_at(const T* end) { truncate(size_t(end - this->data())); }
  void clear() { truncate(0); }

 private:
  static_assert(std::is_trivially_copyable_v<T>);

  std::span<T>& entries() { return *this; }
  void swap(List& other) noexcept {
    std::swap(entries(), other.entries());
    std::swap(capacity_, other.capacity_);
  }
  [[gnu::noinline]] void grow(size_t count) {
    const size_t capacity = std::max({this->size() + count, 2 * capacity_, size_t{32}});
    T* larger = static_cast<T*>(operator new(capacity * sizeof(T)));
    std::ranges::copy(entries(), larger);
    operator delete(this->data());
    entries() = {larger, this->size()}, capacity_ = capacity;
  }

  size_t capacity_ = 0;
};

}  // namespace plait

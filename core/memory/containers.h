// Containers of plain data in the default pool, so that a graph's bookkeeping is counted with
// its values and asks the system for nothing in steady state. Only tiny buffers are on the heap.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "memory/pool.h"

namespace plait {

template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t count) {
    if (count * sizeof(T) <= most_bytes_on_heap) {
      small_ = std::make_unique_for_overwrite<T[]>(count);
    } else {
      block_ = default_pool()->allocate(count * sizeof(T));
    }
    data_ = small_ ? small_.get() : block_.data<T>();
  }
  Buffer(size_t count, T value) : Buffer(count) { std::fill_n(data(), count, value); }

  T* data() const { return data_; }
  T& operator[](size_t index) const { return data()[index]; }

 private:
  // A tiny graph makes several tiny buffers at each read, and the heap is quicker for those.
  static constexpr size_t most_bytes_on_heap = 1 << 10;

  std::unique_ptr<T[]> small_;
  Block block_;
  T* data_ = nullptr;
};

// A buffer for one scope, which is on the stack if it is tiny.
template <class T>
class LocalBuffer {
 public:
  explicit LocalBuffer(size_t count) {
    if (count > std::size(few_)) data_ = (many_ = Buffer<T>(count)).data();
  }
  LocalBuffer(const LocalBuffer&) = delete;

  T* data() const { return data_; }
  T& operator[](size_t index) const { return data_[index]; }

 private:
  T few_[64];
  Buffer<T> many_;
  T* data_ = few_;
};

// A growing array in one piece.
template <class T>
class Growing {
 public:
  T* data() const { return buffer_.data(); }
  T& operator[](size_t index) const { return buffer_[index]; }

  // Gives it at least `count` entries. The new ones are zero.
  void extend(size_t count) {
    if (count <= capacity_) return;
    const size_t capacity = std::max({count, capacity_ + capacity_ / 2, size_t{256}});
    Buffer<T> larger(capacity);
    std::fill(std::copy_n(buffer_.data(), capacity_, larger.data()), larger.data() + capacity, T{});
    buffer_ = std::move(larger), capacity_ = capacity;
  }

 private:
  Buffer<T> buffer_;
  size_t capacity_ = 0;
};

// A growing array whose entries never move, and whose memory is proportional to its length.
template <class T>
class Paged {
 public:
  // Finds entries until the next page is added. A loop can keep it in a register.
  struct Index {
    T& operator[](size_t index) const {
      return *reinterpret_cast<T*>(origins[index / page_length] + index * sizeof(T));
    }

    const uintptr_t* origins;
  };

  size_t size() const { return size_; }
  size_t capacity() const { return pages_.size() * page_length; }
  Index index() const { return {origins_.data()}; }
  T& operator[](size_t at) const { return index()[at]; }

  // These call visit(index, entry) for those from `first` up to `end`.
  [[gnu::always_inline]] void for_each(size_t first, size_t end, auto visit) const {
    while (first < end) {
      T* entry = &(*this)[first];
      const size_t stop = std::min(end, (first / page_length + 1) * page_length);
      for (; first != stop; ++first) visit(first, *entry++);
    }
  }
  [[gnu::always_inline]] void for_each_reversed(size_t first, size_t end, auto visit) const {
    while (first < end) {
      T* entry = &(*this)[end - 1] + 1;
      const size_t stop = std::max(first, (end - 1) / page_length * page_length);
      while (end != stop) visit(--end, *--entry);
    }
  }

  // After this, `count` appends cannot fail.
  void reserve_more(size_t count) {
    while (size_ + count > capacity()) add_page();
  }
  // Whether the next append has to look for its page, or add it.
  bool is_between_pages() const { return next_ == page_end_; }
  [[gnu::noinline]] void turn_page() {
    reserve_more(1);
    next_ = &(*this)[size_];
    page_end_ = next_ + (page_length - size_ % page_length);
  }

  [[gnu::always_inline]] T& append(const T& entry) {
    if (is_between_pages()) turn_page();
    return append_to_page(entry);
  }
  // The same, unless it is between pages.
  [[gnu::always_inline]] T& append_to_page(const T& entry) {
    __builtin_prefetch(reinterpret_cast<char*>(next_) + 512, 1);
    ++size_;
    return *next_++ = entry;
  }
  void truncate(size_t size) { size_ = size, next_ = page_end_ = nullptr; }
  // Keeps the first page.
  void clear() {
    truncate(0);
    if (pages_.size() > 1) pages_.resize(1), origins_.resize(1);
  }

 private:
  static constexpr size_t page_length = 1024;

  [[gnu::noinline]] void add_page() {
    Buffer<T> page(page_length);
    origins_.resize(pages_.size());
    origins_.push_back(reinterpret_cast<uintptr_t>(page.data()) - capacity() * sizeof(T));
    pages_.push_back(std::move(page));
  }

  std::vector<Buffer<T>> pages_;
  // By page: where entry 0 would lie if all were as that page's. An index then needs no remainder.
  std::vector<uintptr_t> origins_;
  size_t size_ = 0;
  T *next_ = nullptr, *page_end_ = nullptr;
};

// Hands out runs of consecutive entries that never move, and takes the latest ones back.
template <class T>
class Stack {
 public:
  // A state of the stack, to which it can go back.
  struct Mark {
    size_t pages;
    T* next;
  };

  T* allocate(size_t count) {
    if (count > size_t(end_ - next_)) add_page(count);
    return std::exchange(next_, next_ + count);
  }

  // Keeps the first page.
  void clear() {
    if (!pages_.empty()) rewind(Mark{1, pages_[0].entries.data()});
  }

  Mark mark() const { return {pages_.size(), next_}; }
  void rewind(Mark mark) {
    pages_.resize(mark.pages);
    next_ = mark.next;
    end_ = pages_.empty() ? nullptr : pages_.back().end;
  }
  // Takes back the run that starts at `first`, and all later ones.
  void rewind(T* first) {
    size_t pages = pages_.size();
    while (!pages_[pages - 1].holds(first)) --pages;
    rewind({pages, first});
  }

 private:
  static constexpr size_t page_length = 2048;

  struct Page {
    bool holds(const T* entry) const {
      return !std::less<>()(entry, entries.data()) && std::less<>()(entry, end);
    }

    Buffer<T> entries;
    T* end;
  };

  [[gnu::noinline]] void add_page(size_t count) {
    const size_t length = std::max(count, page_length);
    Buffer<T> entries(length);
    T* first = entries.data();
    pages_.push_back({std::move(entries), first + length});
    next_ = first, end_ = first + length;
  }

  std::vector<Page> pages_;
  T *next_ = nullptr, *end_ = nullptr;
};

}  // namespace plait

// Commands that go along an axis in order: Sort and Scan.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/cpu/device.h"

namespace plait {
namespace {

// Integers in the same order as the elements, with NaN the largest.
int32_t key_of(bool x) { return x; }
int64_t key_of(int64_t x) { return x; }
int32_t key_of(float x) {
  const auto bits = std::bit_cast<int32_t>(x + 0.0f);  // The sum makes the two zeros one.
  return std::isnan(x) ? INT32_MAX : bits ^ (bits >> 31 & INT32_MAX);
}

// Finds the first few of a line's elements in sorted order. It gathers those that beat the last of
// its few so far, and sorts again when it has twice too many. So a long line is mostly skimmed.
template <class T>
class Sorter {
 public:
  explicit Sorter(const Sort::Item& item)
      : item_(item),
        most_(std::min(2 * item.count, item.extents.length)),
        buffer_(2 * most_),
        entries_(buffer_.data()),
        spare_(entries_ + most_) {}

  void sort_line(const T* x, int64_t* positions) {
    const size_t length = item_.extents.length, stride = item_.extents.inner, count = item_.count;
    const Key flip = item_.descending ? ~Key{} : 0;
    const auto entry_at = [=](size_t k) {
      return Entry{key_of(x[k * stride]) ^ flip, uint32_t(k)};
    };
    for (size_t k = 0; k < most_; ++k) entries_[k] = entry_at(k);
    sort(most_);
    for (size_t next = most_; next < length;) {
      const Entry last = entries_[count - 1];
      size_t size = count;
      for (; next < length && size < most_; ++next) {
        if constexpr (std::is_same_v<T, float>) {
          if (stride == 1) {
            next +=
                kernels().first_beyond(x + next, length - next, x[last.position], item_.descending);
            if (next == length) break;
          }
        }
        if (const Entry entry = entry_at(next); entry.key < last.key) entries_[size++] = entry;
      }
      sort(size);
    }
    for (size_t k = 0; k < count; ++k) positions[k * stride] = entries_[k].position;
  }

 private:
  using Key = decltype(key_of(T{}));
  struct Entry {
    Key key;
    uint32_t position;
  };

  // It is stable. Among a few entries, each counts those that come before it, with no branch.
  void sort(size_t size) {
    constexpr size_t few = 32;
    if (size > few) return sort_by_bytes(size);
    typedef Key Four __attribute__((vector_size(4 * sizeof(Key))));
    for (size_t first = 0; first < size; first += 4) {
      const auto key = [&](size_t lane) { return entries_[std::min(first + lane, size - 1)].key; };
      const Four keys{key(0), key(1), key(2), key(3)};
      const Four places = Four{0, 1, 2, 3} + Key(first);
      Four ranks{}, place{};
      for (size_t k = 0; k < size; ++k, place += 1) {
        const Four other = Four{} + entries_[k].key;
        ranks -= Four((other < keys) | ((other == keys) & (place < places)));
      }
      for (size_t at = first; at < std::min(first + 4, size); ++at)
        spare_[ranks[at - first]] = entries_[at];
    }
    std::swap(entries_, spare_);
  }

  // A radix sort, from the lowest byte up. It skips a byte that is the same in every key.
  void sort_by_bytes(size_t size) {
    const auto digit = [](Entry entry, size_t byte) {
      return (entry.key ^ std::numeric_limits<Key>::min()) >> 8 * byte & 255;
    };
    uint32_t counts[sizeof(Key)][256] = {};
    for (const Entry& entry : std::span(entries_, size)) {
#pragma GCC unroll 8
      for (size_t byte = 0; byte < sizeof(Key); ++byte) ++counts[byte][digit(entry, byte)];
    }
    for (size_t byte = 0; byte < sizeof(Key); ++byte) {
      uint32_t* starts = counts[byte];
      if (starts[digit(entries_[0], byte)] == size) continue;
      std::exclusive_scan(starts, starts + 256, starts, 0u);
      for (const Entry entry : std::span(entries_, size)) {
        spare_[starts[digit(entry, byte)]++] = entry;
      }
      std::swap(entries_, spare_);
    }
  }

  const Sort::Item& item_;
  const size_t most_;
  std::vector<Entry> buffer_;
  Entry *entries_, *spare_;
};

template <class T>
void sort_lines(const Sort::Item& item) {
  if (item.count == 0) return;
  const auto [outer, length, inner] = item.extents;
  Sorter<T> sorter(item);
  for (size_t group = 0; group < outer; ++group) {
    for (size_t column = 0; column < inner; ++column) {
      sorter.sort_line(reinterpret_cast<const T*>(item.x) + group * length * inner + column,
                       item.positions + group * item.count * inner + column);
    }
  }
}

}  // namespace

void CpuDevice::submit(const Sort& command) {
  with_dtype(command.dtype, [&]<class T>(T) {
    for (const Sort::Item& item : command.items) sort_lines<T>(item);
  });
}

void CpuDevice::submit(const Scan& command) {
  for (const Scan::Item& item : command.items) kernels().scan(command.dtype, command.reverse, item);
}

}  // namespace plait

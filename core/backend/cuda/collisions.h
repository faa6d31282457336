// A command's entries take effect as if in order, but a kernel's blocks run in any order. So the
// host finds the entries that write to the same place, and kernels need no atomic additions, whose
// rounding would differ from run to run.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace plait::cuda {

// Where one entry writes.
struct Write {
  // If its step is 1, it tells which floats of the range are written.
  struct Layout {
    uint32_t rows, width;
    int64_t row_stride, step;

    auto operator<=>(const Layout&) const = default;
  };

  Write(const void* first, size_t bytes, bool adds, Layout layout = {})
      : start(uintptr_t(first)), end(start + bytes), layout(layout), adds(adds) {}
  // Of floats. There must be a row.
  static Write of_rows(const void* first, uint32_t rows, uint32_t width, size_t stride, bool adds) {
    const size_t reach = (rows - 1) * stride + width;
    return {first, reach * sizeof(float), adds, {rows, width, int64_t(stride), 1}};
  }

  uintptr_t start, end;
  // Entries with equal ranges and layouts write the same elements, from the same threads.
  Layout layout;
  bool adds;
};

// A quick test that ranges of memory lie apart, with a bit for each cache line. Far lines share
// bits, so it may see an overlap where there is none, but it never misses one.
class Footprint {
 public:
  void clear() { ++round_, last_end_ = 0; }

  // Adds a range, unless it seems to overlap an earlier one. It is then only fit to be cleared.
  [[gnu::always_inline]] bool claim(const void* first, size_t bytes) {
    constexpr size_t line_bytes = 64;
    const auto start = uintptr_t(first);
    // A range that continues the last one may share its last line.
    size_t line = (start + (start == last_end_ ? line_bytes - 1 : 0)) / line_bytes;
    last_end_ = start + bytes;
    for (const size_t end = (last_end_ + line_bytes - 1) / line_bytes; line < end;) {
      const size_t count = std::min(end - line, 64 - line % 64);
      const uint64_t wanted = ~uint64_t{0} >> (64 - count) << line % 64;
      Word& word = words_[line / 64 % word_count];
      const uint64_t taken = word.bits & -uint64_t(word.round == round_);
      if (taken & wanted) return false;
      word = {round_, taken | wanted};
      line += count;
    }
    return true;
  }

  // Starts again, with the range that `write_of` gives for each entry.
  template <class WriteOf = std::identity>
  bool are_apart(const auto& entries, WriteOf write_of = {}) {
    clear();
    return std::ranges::all_of(entries, [&](const auto& entry) {
      const Write& write = write_of(entry);
      return claim(reinterpret_cast<const void*>(write.start), write.end - write.start);
    });
  }

 private:
  static constexpr size_t word_count = 1 << 15;
  struct Word {
    uint64_t round, bits;
  };

  std::vector<Word> words_ = std::vector<Word>(word_count);
  uint64_t round_ = 1;
  uintptr_t last_end_ = 0;
};

// Entries that write the very same elements form a chain, which each thread runs in order. Chains
// that overlap in any other way go to different waves, and each wave is a launch.
struct Waves {
  struct Chain {
    uint32_t first, count;  // In `order`.
  };

  Waves(std::span<const Write> writes, Footprint& footprint);

  std::vector<uint32_t> order;
  std::vector<std::vector<Chain>> waves;
};

// The entries that may share an element with another, in order.
std::vector<uint32_t> find_collisions(std::span<const Write> writes);

}  // namespace plait::cuda

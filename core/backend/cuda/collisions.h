// A command's entries take effect as if in order, but a kernel's blocks run in any order. So the
// host finds the entries that write to the same place, and kernels need no atomic additions, whose
// rounding would differ from run to run.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace plait::cuda {

// Where one entry writes.
struct Write {
  Write(const void* first, size_t bytes, bool adds, std::array<int64_t, 4> layout = {})
      : start(uintptr_t(first)), end(start + bytes), layout(layout), adds(adds) {}

  uintptr_t start, end;
  // Entries with equal ranges and layouts write the same elements, from the same threads.
  std::array<int64_t, 4> layout;
  bool adds;
};

// Entries that write the very same elements form a chain, which each thread runs in order. Chains
// that overlap in any other way go to different waves, and each wave is a launch.
struct Waves {
  struct Chain {
    uint32_t first, count;  // In `order`.
  };

  explicit Waves(std::span<const Write> writes);

  std::vector<uint32_t> order;
  std::vector<std::vector<Chain>> waves;
};

// Which entries may share an element with another.
std::vector<bool> find_collisions(std::span<const Write> writes);

}  // namespace plait::cuda

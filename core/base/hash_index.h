#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace plait {

using std::size_t;

constexpr uint64_t hash_step(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 32);
}

// Finds entries, kept elsewhere, by their hash. Recording asks it several times a node, which
// the standard containers are too slow for.
class HashIndex {
 public:
  static constexpr uint32_t absent = UINT32_MAX;

  HashIndex() = default;
  // With room for about that many entries before it first has to grow.
  explicit HashIndex(size_t expected) : slots_(std::bit_ceil(2 * expected + 2)) {}

  template <class Matches>
  uint32_t find(uint64_t hash, Matches matches) const {
    if (slots_.empty()) return absent;
    for (size_t at = hash;; ++at) {
      const Slot& slot = slots_[at & (slots_.size() - 1)];
      if (slot.entry == absent) return absent;
      if (slot.hash == uint32_t(hash) && matches(slot.entry)) return slot.entry;
    }
  }

  void insert(uint64_t hash, uint32_t entry) {
    if (2 * count_ >= slots_.size()) {
      std::vector<Slot> others(slots_.empty() ? 64 : 2 * slots_.size());
      others.swap(slots_);
      for (const Slot& slot : others) {
        if (slot.entry != absent) place(slot);
      }
    }
    place({uint32_t(hash), entry});
    ++count_;
  }

 private:
  struct Slot {
    uint32_t hash = 0;
    uint32_t entry = absent;
  };

  void place(Slot slot) {
    size_t at = slot.hash;
    while (slots_[at & (slots_.size() - 1)].entry != absent) ++at;
    slots_[at & (slots_.size() - 1)] = slot;
  }

  std::vector<Slot> slots_;
  size_t count_ = 0;
};

}  // namespace plait

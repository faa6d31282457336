#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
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
  explicit HashIndex(size_t expected) {
    if (2 * expected > few_.size()) many_.resize(std::bit_ceil(2 * expected));
  }

  template <class Matches>
  uint32_t find(uint64_t hash, Matches matches) const {
    const auto slots = many_.empty() ? std::span<const Slot>(few_) : many_;
    for (size_t at = hash;; ++at) {
      const Slot& slot = slots[at & (slots.size() - 1)];
      if (slot.entry == absent) return absent;
      if (slot.hash == uint32_t(hash) && matches(slot.entry)) return slot.entry;
    }
  }

  void insert(uint64_t hash, uint32_t entry) {
    if (2 * count_ >= slots().size()) grow();
    place({uint32_t(hash), entry}, slots());
    ++count_;
  }

  // It keeps its room only if that is small, so that clearing stays cheap.
  void clear() {
    if (count_ == 0) return;
    if (many_.size() > 256) many_ = std::vector<Slot>();
    std::memset(static_cast<void*>(slots().data()), 0xff, slots().size_bytes());  // All absent.
    count_ = 0;
  }

 private:
  struct Slot {
    uint32_t hash = 0;
    uint32_t entry = absent;
  };

  std::span<Slot> slots() { return many_.empty() ? std::span<Slot>(few_) : many_; }

  static void place(Slot slot, std::span<Slot> slots) {
    size_t at = slot.hash;
    while (slots[at & (slots.size() - 1)].entry != absent) ++at;
    slots[at & (slots.size() - 1)] = slot;
  }

  [[gnu::noinline]] void grow() {
    std::vector<Slot> larger((many_.empty() ? 8 : 2) * slots().size());
    for (const Slot& slot : slots()) {
      if (slot.entry != absent) place(slot, larger);
    }
    many_ = std::move(larger);
  }

  std::array<Slot, 16> few_;  // Until they are outgrown.
  std::vector<Slot> many_;
  size_t count_ = 0;
};

}  // namespace plait

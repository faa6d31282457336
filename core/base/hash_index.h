#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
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
    if (2 * expected <= few_.size()) return;
    many_.resize(std::bit_ceil(2 * expected));
    mask_ = many_.size() - 1;
  }

  [[gnu::always_inline]] uint32_t find(uint64_t hash, auto matches) const {
    return slot_for(hash, matches).number - 1;
  }

  void insert(uint64_t hash, uint32_t entry) {
    find_or_insert(hash, entry, [](uint32_t) { return false; });
  }
  // As `find`, but if there is no match it inserts the entry.
  [[gnu::always_inline]] uint32_t find_or_insert(uint64_t hash, uint32_t entry, auto matches) {
    if (2 * count_ > mask_) grow();
    Slot& slot = const_cast<Slot&>(slot_for(hash, matches));
    if (slot.number != 0) return slot.number - 1;
    slot = {uint32_t(hash), entry + 1};
    ++count_;
    return absent;
  }

  // It keeps its room only if that is small, so that clearing stays cheap.
  void clear() {
    if (count_ == 0) return;
    if (many_.size() > 256) many_ = std::vector<Slot>(), mask_ = few_.size() - 1;
    std::ranges::fill(many_, Slot{});
    few_ = {}, count_ = 0;
  }

 private:
  struct Slot {
    uint32_t hash;
    uint32_t number;  // The entry plus one, so that an empty slot is all zeros.
  };

  // The one that matches, or else an empty one.
  [[gnu::always_inline]] const Slot& slot_for(uint64_t hash, auto matches) const {
    const Slot* slots = many_.empty() ? few_.data() : many_.data();
    for (size_t at = hash;; ++at) {
      const Slot& slot = slots[at & mask_];
      if (slot.number == 0 || (slot.hash == uint32_t(hash) && matches(slot.number - 1)))
        return slot;
    }
  }

  [[gnu::noinline]] void grow() {
    HashIndex larger((many_.empty() ? 4 : 1) * (mask_ + 1));
    for (const Slot& slot : many_.empty() ? std::span<Slot>(few_) : many_) {
      if (slot.number == 0) continue;
      const_cast<Slot&>(larger.slot_for(slot.hash, [](uint32_t) { return false; })) = slot;
    }
    many_ = std::move(larger.many_), mask_ = larger.mask_;
  }

  std::array<Slot, 16> few_{};  // Until they are outgrown.
  std::vector<Slot> many_;
  size_t mask_ = few_.size() - 1, count_ = 0;
};

}  // namespace plait

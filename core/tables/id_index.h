#pragma once

#include <bit>
#include <vector>

#include "base/hash_index.h"

namespace plait::tables {

// Rows lie at random in memory, so each loop prefetches what it will need this many turns later.
constexpr size_t prefetch_distance = 12;

inline void prefetch(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // Without this, GCC finds that the caller has no effect, and drops the call.
}

// A hash map from any int64 to a row number, by linear probing. An entry takes 16 to 32 bytes.
class IdIndex {
 public:
  static constexpr uint32_t absent = UINT32_MAX;

  IdIndex() : slots_(2) {}

  // Makes room for `count` entries in all.
  void reserve(size_t count) {
    if (4 * count < 3 * slots_.size()) return;
    std::vector<Slot> others(std::bit_ceil(count + count / 3 + 2));
    others.swap(slots_);
    for (const Slot& slot : others) {
      if (slot.number != absent) (*this)[slot.id] = slot.number;
    }
  }

  uint32_t find(int64_t id) const { return slots_[probe(id)].number; }

  // Gives `absent` for a new id, whose number the caller then sets. Reserve room for it first.
  uint32_t& operator[](int64_t id) {
    Slot& slot = slots_[probe(id)];
    slot.id = id;
    return slot.number;
  }

  void prefetch_slot(int64_t id) const { prefetch(&slots_[first_slot(id)]); }
  size_t bytes() const { return slots_.size() * sizeof(Slot); }

 private:
  struct Slot {
    [[gnu::packed]] int64_t id = 0;
    uint32_t number = absent;
  };

  size_t first_slot(int64_t id) const {
    return hash_step(hash_step(0, id), 0) & (slots_.size() - 1);
  }

  // The slot that holds the id, or else the empty one where it belongs.
  size_t probe(int64_t id) const {
    size_t at = first_slot(id);
    while (slots_[at].number != absent && slots_[at].id != id) at = (at + 1) & (slots_.size() - 1);
    return at;
  }

  std::vector<Slot> slots_;
};

}  // namespace plait::tables

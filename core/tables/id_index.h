#pragma once

#include <bit>
#include <vector>

#include "base/hash_index.h"
#include "memory/containers.h"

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

  // Makes room for `count` entries in all.
  void reserve(size_t count) {
    if (4 * count < 3 * size_) return;
    const size_t size = std::bit_ceil(count + count / 3 + 2);
    const Buffer<Slot> old = std::exchange(slots_, Buffer<Slot>(size, {}));
    for (const Slot& slot : std::span(old.data(), std::exchange(size_, size))) {
      if (slot.number != absent) (*this)[slot.id] = slot.number;
    }
  }

  uint32_t find(int64_t id) const { return slots_[probe(id)].number; }

  std::vector<uint32_t> find_all(std::span<const int64_t> ids) const {
    std::vector<uint32_t> numbers(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      if (const size_t later = i + 4 * prefetch_distance; later < ids.size()) {
        prefetch(&slots_[first_slot(ids[later])]);
      }
      numbers[i] = find(ids[i]);
    }
    return numbers;
  }

  // Gives `absent` for a new id, whose number the caller then sets. Reserve room for it first.
  uint32_t& operator[](int64_t id) {
    Slot& slot = slots_[probe(id)];
    slot.id = id;
    return slot.number;
  }

  // Later entries move back into the hole where they may, since a search ends at an empty slot.
  void erase(int64_t id) {
    size_t hole = probe(id);
    for (size_t at = wrap(hole + 1); slots_[at].number != absent; at = wrap(at + 1)) {
      if (wrap(at - first_slot(slots_[at].id)) >= wrap(at - hole)) {
        slots_[std::exchange(hole, at)] = slots_[at];
      }
    }
    slots_[hole] = {};
  }

  size_t bytes() const { return size_ * sizeof(Slot); }

 private:
  struct Slot {
    [[gnu::packed]] int64_t id = 0;
    uint32_t number = absent;
  };

  size_t wrap(size_t at) const { return at & (size_ - 1); }
  size_t first_slot(int64_t id) const { return wrap(hash_step(hash_step(0, id), 0)); }

  // The slot that holds the id, or else the empty one where it belongs.
  size_t probe(int64_t id) const {
    size_t at = first_slot(id);
    while (slots_[at].number != absent && slots_[at].id != id) at = wrap(at + 1);
    return at;
  }

  size_t size_ = 2;
  Buffer<Slot> slots_{size_, {}};  // The pool has huge pages, which make a probe cheaper.
};

}  // namespace plait::tables

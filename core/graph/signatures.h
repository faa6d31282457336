#pragma once

#include <bit>
#include <deque>

#include "base/hash_index.h"
#include "graph/primitive.h"

namespace plait {

// Numbers one step or view of a program, so that each tape can remember what it last made of it.
struct Site {
  static inline std::atomic<uint64_t> count{0};
  uint64_t number = ++count;
};

// One tape's types, signatures and batch classes, each kept once. They are its own, so it needs no
// lock for them.
class Signatures {
 public:
  // What tells one signature from another. An operand's word is its type and its shared node.
  struct Key {
    const Primitive* primitive;
    std::span<const int64_t> attributes;
    std::span<const uint64_t> operands;

    static uint64_t word(const Type& type, SharedId shared) {
      return uint64_t(shared) << 32 | type.id;
    }
    static uint64_t word(const Signature& signature, size_t slot) {
      return word(*signature.operands[slot], signature.shared[slot]);
    }
    uint64_t hash() const {
      auto hash = hash_step(0, reinterpret_cast<uintptr_t>(primitive));
      for (int64_t attribute : attributes) hash = hash_step(hash, uint64_t(attribute));
      for (uint64_t operand : operands) hash = hash_step(hash, operand);
      return hash;
    }
  };

  const Type* intern(const Type& type);

  // What this tape has last found for a site. Both are null at first.
  struct AtSite {
    uint64_t site = 0;
    const Type* type = nullptr;
    Signature* signature = nullptr;
  };
  AtSite& at(Site site) {
    constexpr size_t remembered = 512;
    if (at_sites_.empty()) at_sites_.resize(remembered);
    AtSite& known = at_sites_[site.number % remembered];
    if (known.site != site.number) known = {site.number};
    return known;
  }

  Signature* find(const Key& key) {
    const uint32_t id = signature_index_.find(key.hash(), [&](uint32_t candidate) {
      const Entry& entry = *entries_[candidate];
      return entry.signature.primitive.get() == key.primitive &&
             same(entry.operands, key.operands) && same(entry.signature.attributes, key.attributes);
    });
    return id == HashIndex::absent ? nullptr : &entries_[id]->signature;
  }

  // Most operations have at most three operands and two attributes. Their keys have a fixed size,
  // and are looked for first in a small table of recent ones, with no loop and no pointer to
  // follow.
  struct ShortKey {
    static constexpr size_t most_operands = 3, most_attributes = 2;

    uintptr_t primitive = 0;  // Its address, plus the number of attributes.
    uint64_t operands[most_operands] = {UINT64_MAX, UINT64_MAX, UINT64_MAX};
    int64_t attributes[most_attributes] = {};
  };
  // Null unless the key was seen lately, and is at its own place or, with `neighbour`, next door.
  [[gnu::always_inline]] Signature* find_recent(const ShortKey& key, bool neighbour = false) const {
    const auto& [primitive, x, a] = key;
    const auto& [known, signature] = recent_[recent_place(key) ^ neighbour];
    const uint64_t differences = (known.primitive ^ primitive) | (known.operands[0] ^ x[0]) |
                                 (known.operands[1] ^ x[1]) | (known.operands[2] ^ x[2]) |
                                 (known.attributes[0] ^ a[0]) | (known.attributes[1] ^ a[1]);
    return differences == 0 ? signature : nullptr;
  }
  // The key that had its place moves next door, or two that collide would keep evicting each other.
  void add_recent(const ShortKey& key, Signature& signature) {
    const size_t place = recent_place(key);
    if (recent_[place].signature) recent_[place ^ 1] = recent_[place];
    recent_[place] = {key, &signature};
  }

  // Runs the primitive's shape rule, which may throw.
  Signature& add(const std::shared_ptr<const Primitive>& primitive, const Key& key);

  // As `find`, and then `add` if need be. The operands must have the dtypes that it wants.
  const Signature& get(const std::shared_ptr<const Primitive>& primitive,
                       std::span<const int64_t> attributes, std::span<const uint64_t> operands) {
    const Key key{primitive.get(), attributes, operands};
    const Signature* known = find(key);
    return known ? *known : add(primitive, key);
  }

  size_t size() const { return entries_.size(); }
  // Roughly the memory that it holds.
  size_t bytes() const {
    return entries_.size() * 2 * sizeof(Entry) + operand_count_ * 3 * sizeof(uint64_t) +
           types_.size() * sizeof(Type);
  }
  bool are_all_pure() const { return are_all_pure_; }
  size_t batch_class_count() const { return batch_classes_.size(); }
  Signature& operator[](size_t id) { return entries_[id]->signature; }
  // Keeps the types, which tensors still point to.
  void clear();
  // Exchanges all but the types.
  void swap_entries(Signatures& other) noexcept;

 private:
  struct Entry {
    std::vector<uint64_t> operands;
    Signature signature;
  };

  // These are a word or two long, where a call to memcmp would cost the most.
  static bool same(const auto& a, const auto& b) {
    if (a.size() != b.size()) return false;
    for (size_t i = 0; i < a.size(); ++i) {
      if (a[i] != b[i]) return false;
    }
    return true;
  }

  [[gnu::always_inline]] static size_t recent_place(const ShortKey& key) {
    const auto& [primitive, x, a] = key;
    const uint64_t mixed =
        primitive + x[0] + std::rotl(x[1], 11) + std::rotl(x[2], 22) + (a[0] << 7);
    return (mixed * 0x9e3779b97f4a7c15) >> 57;
  }

  const BatchClass* batch_class_of(const Signature& signature);

  struct Recent {
    ShortKey key;
    Signature* signature = nullptr;
  };

  std::array<Recent, 128> recent_;
  std::vector<AtSite> at_sites_;
  std::deque<Type> types_;
  HashIndex type_index_;
  std::vector<std::unique_ptr<Entry>> entries_;
  size_t operand_count_ = 0;  // Of all the entries.
  bool are_all_pure_ = true;  // Those that it has ever had.
  HashIndex signature_index_;
  std::vector<std::unique_ptr<BatchClass>> batch_classes_;
  HashIndex batch_class_index_;
};

}  // namespace plait

#pragma once

#include <bit>
#include <deque>

#include "base/hash_index.h"
#include "graph/primitive.h"

namespace plait {

// A place that records one primitive with the same attributes again and again: an operation of a
// frontend, or a step of a program. Each tape remembers the signatures that it has had there.
struct Site {
  static Site make() { return {++count}; }

  static inline std::atomic<uint64_t> count{0};
  uint64_t number = UINT64_MAX;  // This one stands for no site.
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
    uint64_t hash() const {
      auto hash = hash_step(0, reinterpret_cast<uintptr_t>(primitive));
      for (int64_t attribute : attributes) hash = hash_step(hash, uint64_t(attribute));
      for (uint64_t operand : operands) hash = hash_step(hash, operand);
      return hash;
    }
  };

  explicit Signatures(bool with_gradients = true) : with_gradients_(with_gradients) {}

  const Type* intern(const Type& type);

  // The same for a site that always has this type, on whichever device.
  const Type* intern(Site site, const Type& type, Device& device) {
    Recent& recent = recent_[place_of(site.number)];
    if (recent.site != site.number || recent.type->device != &device) {
      recent = {.site = site.number, .type = intern(type.on(device))};
    }
    return recent.type;
  }

  Signature* find(const Key& key) {
    const uint32_t id = signature_index_.find(key.hash(), [&](uint32_t candidate) {
      const Signature& known = *signatures_[candidate];
      return known.primitive.get() == key.primitive && same(known.words, key.operands) &&
             same(known.attributes, key.attributes);
    });
    return id == HashIndex::absent ? nullptr : signatures_[id].get();
  }

  // What the site has had lately for `count` operands, each of which has word_at(slot). Or null.
  [[gnu::always_inline]] const Signature* recall(Site site, size_t count, auto word_at) const {
    const auto fits = [&](const Recent& recent) __attribute__((always_inline)) {
      if (recent.site != site.number || recent.signature->arity != count) return false;
      const uint64_t* words = recent.signature->words.data();
#pragma GCC unroll 3
      for (size_t slot = 0; slot < count; ++slot) {
        if (words[slot] != word_at(slot)) return false;
      }
      return true;
    };
    const size_t place = place_of(site, count, word_at);
    if (fits(recent_[place])) [[likely]]
      return recent_[place].signature;
    return fits(recent_[place ^ 1]) ? recent_[place ^ 1].signature : nullptr;
  }
  void remember(Site site, const Signature& signature);

  // Runs the primitive's shape rule, which may throw.
  Signature& add(const std::shared_ptr<const Primitive>& primitive, const Key& key);

  // As `find`, and then `add` if need be. The operands must have the dtypes that it wants.
  const Signature& get(const std::shared_ptr<const Primitive>& primitive,
                       std::span<const int64_t> attributes, std::span<const uint64_t> operands) {
    const Key key{primitive.get(), attributes, operands};
    const Signature* known = find(key);
    return known ? *known : add(primitive, key);
  }

  size_t size() const { return signatures_.size(); }
  // Roughly the memory that it holds.
  size_t bytes() const {
    return size() * 2 * sizeof(Signature) + operand_count_ * 3 * sizeof(uint64_t) +
           types_.size() * sizeof(Type);
  }
  bool are_all_pure() const { return are_all_pure_; }
  size_t batch_class_count() const { return batch_classes_.size(); }
  Signature& operator[](size_t id) { return *signatures_[id]; }
  // Keeps the types, which tensors still point to.
  void clear();
  // Exchanges all but the types.
  void swap_entries(Signatures& other) noexcept;

 private:
  // A site has either signatures or a type, and never both.
  struct Recent {
    uint64_t site = 0;
    union {
      const Signature* signature = nullptr;
      const Type* type;
    };
  };

  // These are a word or two long, where a call to memcmp would cost the most.
  static bool same(const auto& a, const auto& b) {
    if (a.size() != b.size()) return false;
    for (size_t i = 0; i < a.size(); ++i) {
      if (a[i] != b[i]) return false;
    }
    return true;
  }

  static size_t place_of(uint64_t mixed) { return (mixed * 0x9e3779b97f4a7c15) >> 56; }
  // The first few operands are enough to tell a site's signatures apart.
  [[gnu::always_inline]] static size_t place_of(Site site, size_t count, auto word_at) {
    uint64_t mixed = (site.number << 16) + (count << 12) + word_at(0);
    if (count > 1) mixed += std::rotl(word_at(1), 7);
    if (count > 2) mixed += std::rotl(word_at(2), 14);
    return place_of(mixed);
  }

  const BatchClass* batch_class_of(const Signature& signature);

  bool with_gradients_;
  std::array<Recent, 256> recent_;
  std::deque<Type> types_;
  HashIndex type_index_;
  std::vector<std::unique_ptr<Signature>> signatures_;
  size_t operand_count_ = 0;  // Of all the signatures.
  bool are_all_pure_ = true;  // Those that it has ever had.
  HashIndex signature_index_;
  std::vector<std::unique_ptr<BatchClass>> batch_classes_;
  HashIndex batch_class_index_;
};

}  // namespace plait

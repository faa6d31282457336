#include "graph/signatures.h"

#include "backend/device.h"

namespace plait {

const Type* Signatures::intern(const Type& type) {
  uint64_t hash = hash_step(1, uint64_t(type.dtype));
  for (int64_t length : type.shape) hash = hash_step(hash, uint64_t(length));
  Device& device = type.device ? *type.device : host();
  const uint32_t id = type_index_.find(hash, [&](uint32_t other) {
    return types_[other] == type && types_[other].device == &device;
  });
  if (id != HashIndex::absent) return &types_[id];
  Type& added = types_.emplace_back(type);
  added.device = &device;
  added.id = uint32_t(types_.size() - 1);
  type_index_.insert(hash, added.id);
  return &added;
}

// The one that had its place moves next door, or two that collide would keep evicting each other.
void Signatures::remember(Site site, const Signature& signature) {
  if (site.number == Site().number) return;
  const size_t place =
      place_of(site, signature.arity, [&](size_t slot) { return signature.words[slot]; });
  Recent& recent = recent_[place];
  if (recent.site == site.number && recent.signature == &signature) return;
  if (recent.site != 0) recent_[place ^ 1] = recent;
  recent = {.site = site.number, .signature = &signature};
}

Signature& Signatures::add(const std::shared_ptr<const Primitive>& primitive, const Key& key) {
  auto added = std::make_unique<Signature>();
  Signature& signature = *added;
  signature.arity = uint32_t(key.operands.size());
  signature.primitive = primitive;
  signature.with_gradients = with_gradients_;
  signature.attributes.assign(key.attributes.begin(), key.attributes.end());
  signature.words.assign(key.operands.begin(), key.operands.end());
  signature.operands.reserve(signature.arity);
  for (uint32_t slot = 0; slot < signature.arity; ++slot) {
    signature.operands.push_back(&types_[uint32_t(signature.words[slot])]);
    signature.device = signature.operands[0]->device;
    signature.mixed_devices |= signature.operands[slot]->device != signature.device;
    const bool is_computed = signature.shared(slot) < first_parameter_id;
    signature.shares_computed_operand |= is_computed;
    signature.unshared_count += !signature.is_shared(slot);
    if (signature.is_shared(slot) && !is_computed) continue;
    if (signature.end_of_varying == 0) signature.first_varying = slot;
    signature.end_of_varying = slot + 1;
  }

  Type inferred = primitive->infer(signature);
  inferred.device = signature.device;
  signature.result = intern(inferred);
  const Type& result = *signature.result;
  signature.bytes = signature.parts * result.bytes() + signature.saved * sizeof(float);
  signature.elements = uint32_t(signature.parts * result.size);
  signature.differentiable = signature.differentiable && result.dtype == DType::float32;
  size_t elements = result.size;
  for (const Type* operand : signature.operands) elements = std::max(elements, operand->size);
  if (signature.work == 0) signature.work = 8 * elements;
  signature.batch_class = batch_class_of(signature);

  signatures_.push_back(std::move(added));
  are_all_pure_ &= signature.pure;
  operand_count_ += key.operands.size();
  signature_index_.insert(key.hash(), uint32_t(size() - 1));
  return signature;
}

const BatchClass* Signatures::batch_class_of(const Signature& signature) {
  const BatchClass wanted{uint32_t(batch_classes_.size()),
                          signature.primitive.get(),
                          signature.batch_key,
                          signature.operands[0]->dtype,
                          signature.result->dtype,
                          signature.operands[0]->device,
                          signature.device};
  const auto fields = [](const BatchClass& of) {
    return std::tie(of.primitive, of.key, of.operand_dtype, of.result_dtype, of.operand_device,
                    of.result_device);
  };
  const uint64_t hash = hash_step(hash_step(0, wanted.key), uintptr_t(wanted.primitive));
  const uint32_t id = batch_class_index_.find(
      hash, [&](uint32_t other) { return fields(*batch_classes_[other]) == fields(wanted); });
  if (id != HashIndex::absent) return batch_classes_[id].get();
  batch_classes_.push_back(std::make_unique<BatchClass>(wanted));
  batch_class_index_.insert(hash, wanted.id);
  return batch_classes_.back().get();
}

void Signatures::clear() {
  recent_ = {};
  batch_class_index_ = {};
  batch_classes_.clear();
  signature_index_ = {};
  signatures_.clear();
  operand_count_ = 0;
}

void Signatures::swap_entries(Signatures& other) noexcept {
  std::swap(recent_, other.recent_);
  std::swap(signatures_, other.signatures_);
  std::swap(operand_count_, other.operand_count_);
  std::swap(signature_index_, other.signature_index_);
  std::swap(batch_classes_, other.batch_classes_);
  std::swap(batch_class_index_, other.batch_class_index_);
}

}  // namespace plait

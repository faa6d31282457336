#include "graph/tape.h"

#include "base/error.h"

namespace plait {

void Tape::grow() {
  constexpr size_t most_nodes = 2'000'000'000;
  static_assert(most_nodes < first_parameter_id);
  if (nodes_.size() >= most_nodes) {
    fail(Fault::memory, "expected fewer than ", most_nodes, " nodes in one graph");
  }
  nodes_.turn_page();
}

namespace {

const void* storage_of(const Tape::Source& source) {
  return source.weights ? static_cast<const void*>(source.weights.get()) : source.array.get();
}

uint64_t source_hash(const void* storage) {
  return hash_step(0, reinterpret_cast<uintptr_t>(storage));
}

bool needs_decoding(const Primitive& primitive, std::span<const int64_t> attributes,
                    std::span<const Ref> operands, size_t slot) {
  if (operands[slot].type->storage == Storage::plain) return false;
  std::vector<const Type*> types;
  for (const Ref& operand : operands) types.push_back(operand.type);
  return !primitive.reads_narrow(slot, attributes, types);
}

}  // namespace

uint64_t Tape::Source::hash() const { return source_hash(storage_of(*this)); }

void Tape::index_source(uint32_t index) { source_index_.insert(sources_[index].hash(), index); }

Ref Tape::source_leaf(const void* storage, Node::Kind kind, bool needs_gradient, const Type& type,
                      auto make_source) {
  const uint32_t known = source_index_.find(source_hash(storage), [&](uint32_t index) {
    if (storage_of(sources_[index]) != storage) return false;
    const Node& leaf = nodes_[sources_[index].leaf.node];
    const bool is_old = kind == Node::Kind::weights && index < old_sources_;
    const bool same = !is_old && leaf.kind == kind && leaf.needs_gradient == needs_gradient;
    has_repeated_parameters_ |= !same;  // This storage has another leaf than the one wanted.
    return same;
  });
  if (known != HashIndex::absent) return sources_[known].leaf;
  const Ref leaf = add_leaf(kind, signatures.intern(type));
  nodes_[leaf.node].source = uint32_t(sources_.size());
  nodes_[leaf.node].needs_gradient = needs_gradient;
  sources_.push_back(make_source(leaf));
  index_source(nodes_[leaf.node].source);
  return leaf;
}

Ref Tape::constant(const std::shared_ptr<Array>& array, bool takes_gradient) {
  return source_leaf(array.get(), Node::Kind::constant, takes_gradient, array->type, [&](Ref leaf) {
    nodes_[leaf.node].value = array->data<std::byte>();
    constant_bytes_ += array->type.bytes();
    return Source{array, nullptr, leaf};
  });
}

Ref Tape::placeholder(const Type& type) {
  const Ref leaf = add_leaf(Node::Kind::placeholder, signatures.intern(type));
  nodes_[leaf.node].source = uint32_t(sources_.size());
  sources_.push_back({nullptr, nullptr, leaf});
  has_placeholders_ = true;
  return leaf;
}

void Tape::refuse_placeholders() const {
  if (has_placeholders_) fail(Fault::state, "expected no values to be needed inside plait.compile");
}

Ref Tape::parameter(const std::shared_ptr<Weights>& weights, bool by_rows, bool trains) {
  if (!snapshot_) snapshot();
  const auto kind = by_rows ? Node::Kind::table : Node::Kind::weights;
  return source_leaf(weights.get(), kind, with_gradients && trains,
                     weights->type.on(weights->device()), [&](Ref leaf) {
                       weights->note_use(!by_rows);
                       if (!weights->used) weights->used = true;
                       nodes_[leaf.node].shared_depth = 1;
                       return Source{nullptr, weights, leaf};
                     });
}

NodeId Tape::add_twin(NodeId id) {
  Node twin = nodes_[id];
  if (twin.kind != Node::Kind::literal) {
    twin.buffer = {0, device_of(twin).number};
    twin.signature = nullptr, twin.kind = Node::Kind::result;
  }
  twin.needs_gradient = false;
  reserve();
  nodes_.append(twin);
  return NodeId(size() - 1);
}

Tape::Recorded Tape::record(const std::shared_ptr<const Primitive>& primitive,
                            std::span<const int64_t> attributes, std::span<Ref> operands,
                            Site site) {
  Signature& signature = signature_for(primitive, attributes, operands);
  const Recorded recorded = record_with(signature, operands);
  if (signature.primitive == primitive) signatures.remember(site, signature);
  return recorded;
}

Tape::Recorded Tape::record_with(Signature& signature, std::span<Ref> operands) {
  // Indices that are given as inputs are checked now, so that the traceback shows the line.
  if (signature.indices && nodes_[operands[1].node].is_input()) {
    check_indices({reinterpret_cast<const int64_t*>(read(operands[1])), signature.size(1)},
                  signature.indices->length, signature.indices->wraps);
  }
  if (signature.view) {
    if (const std::optional<Ref> part = view(signature, operands)) return {*part, 1, true};
  }
  if (signature.mixed_devices || signature.device != &device) [[unlikely]] {
    if (places_operations) return record_placed(signature, operands);
  } else if (!signature.gives_shared()) {
    signature.is_ordinary = !signature.indices && !signature.view;
    signature.is_ordinary_but_for_indices = signature.indices.has_value();
  }
  return {{Operand::start_of(add_or_share(signature, operands)), signature.result},
          uint32_t(signature.parts)};
}

Signature& Tape::signature_for(const std::shared_ptr<const Primitive>& primitive,
                               std::span<const int64_t> attributes, std::span<Ref> operands) {
  if (key_words_.size() < operands.size()) key_words_.resize(operands.size());
  for (size_t slot = 0; slot < operands.size(); ++slot) {
    key_words_[slot] = key_word(nodes_[operands[slot].node], operands[slot]);
  }
  const Signatures::Key key{primitive.get(), attributes, {key_words_.data(), operands.size()}};
  if (Signature* known = signatures.find(key)) return *known;

  if (const auto absorbing = bypass_producer(*primitive, operands)) {
    return signature_for(absorbing, attributes, operands);
  }

  DType common = DType::boolean;
  for (const Ref& operand : operands) common = std::max(common, operand.type->dtype);
  bool converted = false;
  for (size_t slot = 0; slot < operands.size(); ++slot) {
    const DType given = operands[slot].type->dtype;
    const DType wanted = primitive->operand_dtype(slot, given, common);
    if (wanted == given && !needs_decoding(*primitive, attributes, operands, slot)) continue;
    operands[slot] = convert(operands[slot], wanted);
    converted = true;
  }
  return converted ? signature_for(primitive, attributes, operands)
                   : signatures.add(primitive, key);
}

// Points the last operand at the parameter that it was made from, if some primitive can read that
// in its place, as `x @ weight.T` can. Gives that primitive, or null. A gradient might be asked for
// with respect to the operand, so one that takes a gradient stays.
std::shared_ptr<const Primitive> Tape::bypass_producer(const Primitive& primitive,
                                                       std::span<Ref> operands) {
  if (operands.size() < 2) return nullptr;
  Ref& operand = operands.back();
  const Node& made = nodes_[operand.node];
  const Signature* producer = made.signature;
  if (!producer || producer->only_node != operand.node || made.needs_gradient ||
      *producer->result != *operand.type) {
    return nullptr;
  }
  auto absorbing = primitive.absorbing(*producer, *operands[0].type);
  if (!absorbing) return nullptr;
  NodeId source = made.operands[0].node;
  const Signature* decoder = nodes_[source].signature;
  if (decoder && decoder->primitive != cast_) return nullptr;
  if (decoder) source = nodes_[source].operands[0].node;
  const Node& leaf = nodes_[source];
  if (leaf.kind != Node::Kind::weights || leaf.source < old_sources_) return nullptr;
  const Ref whole = sources_[leaf.source].leaf;
  if (whole.type->shape != producer->shape(0)) return nullptr;
  producer->is_bypassed = true;
  if (decoder) decoder->is_bypassed = true;
  operand = whole;
  return absorbing;
}

Ref Tape::convert(Ref ref, DType dtype) {
  const Node& node = nodes_[ref.node];
  if (node.kind == Node::Kind::literal && ref.type->shape.rank() == 0 &&
      ref.type->dtype == DType::int64 && dtype == DType::float32) {
    return literal(float(node.literal));
  }
  const int64_t target[] = {int64_t(dtype)};
  return record(cast_, target, {&ref, 1}).first;
}

std::optional<Ref> Tape::view(const Signature& signature, std::span<Ref> operands) {
  size_t offset = signature.view->offset;
  if (signature.indices) {
    const Node& index = nodes_[operands[1].node];
    if (index.kind != Node::Kind::literal) return std::nullopt;
    const int64_t from_start =
        index.literal + (index.literal < 0 ? int64_t(signature.indices->length) : 0);
    offset += size_t(from_start) * signature.view->stride;
  }
  // An empty view at the end of one result would otherwise seem to belong to the next.
  if (signature.result->size == 0) offset = 0;
  Ref whole = operands[0];
  if (nodes_[whole.node].kind == Node::Kind::table) return std::nullopt;
  // A tensor must stay readable after a step, so it views a copy of a parameter, made once.
  if (nodes_[whole.node].kind == Node::Kind::weights) whole = convert(whole, DType::float32);
  has_views |= !nodes_[whole.node].is_shared();
  const Type* type = signature.result;
  if (type->device != whole.type->device) type = signatures.intern(type->on(*whole.type->device));
  return Ref{{whole.node, uint32_t(whole.offset + offset)}, type};
}

NodeId Tape::add_or_share(Signature& signature, std::span<Ref> operands) {
  signature.is_reused = signature.only_node != no_node;
  if (signature.is_reused) return signature.only_node;
  const NodeId id =
      add_node(signature, operands.size(), [&](size_t slot) { return input(operands[slot]); })
          .ref()
          .node;
  if (signature.gives_shared()) share(id, signature);
  return id;
}

// Each user of a shared node needs a signature of its own. A long chain of work on parameters
// alone would make one for every node, so sharing stops at some depth.
void Tape::share(NodeId id, Signature& signature) {
  Node& node = nodes_[id];
  constexpr uint8_t deepest = 12;
  uint8_t depth = 0;
  for (Operand input : node.inputs()) depth = std::max(depth, nodes_[input.node].shared_depth);
  if (depth > deepest) return;
  shared_signatures_.push_back(&signature);
  node.shared_depth = depth + 1;
  signature.only_node = id;
}

const std::shared_ptr<WeightSnapshot>& Tape::snapshot() {
  require_weights();
  if (!snapshot_) snapshot_ = std::make_shared<WeightSnapshot>();
  return snapshot_;
}

void Tape::require_weights() const {
  if (weights_ended_) {
    fail(Fault::state,
         "an optimizer has stepped with this graph's gradients, so the graph can no longer use "
         "the weights; start a new Graph for each step");
  }
}

void Tape::bind_weights() {
  refuse_placeholders();
  for (; bound_sources_ < sources_.size() && !weights_ended_; ++bound_sources_) {
    Source& source = sources_[bound_sources_];
    Node& leaf = nodes_[source.leaf.node];
    if (leaf.kind != Node::Kind::weights) continue;
    source.array = on_device(snapshot()->whole(*source.weights), device_of(leaf));
    leaf.value = source.array->data<std::byte>();
  }
}

void Tape::release_weights(bool renewable) {
  unbind_weights(0);
  old_sources_ = lost_weights_before_ = 0;
  renewed_ = renewed_ && !sources_.empty();
  weights_ended_ = weights_ended_ || !renewable;
}

void Tape::renew_weights() {
  if (!with_gradients) return release_weights(true);
  // Each leaf counts for at least a little, since its signatures take room too.
  constexpr size_t most_bytes = 256 << 20, least_bytes = 64 << 10;
  size_t bytes = 0, end_of_weights = 0;
  for (size_t index = 0; index < sources_.size(); ++index) {
    const Ref& leaf = sources_[index].leaf;
    if (nodes_[leaf.node].kind != Node::Kind::weights) continue;
    bytes += std::max(leaf.type->bytes(), least_bytes);
    end_of_weights = index + 1;
  }
  // The first version is always kept.
  const bool fits =
      bytes <= most_bytes || !renewed_ || old_sources_ == 0 || end_of_weights <= old_sources_;
  renewed_ = renewed_ || bytes > 0;
  if (fits) old_sources_ = sources_.size();
  if (!fits) lost_weights_before_ = NodeId(size());
  unbind_weights(old_sources_);
}

bool Tape::has_lost_weights_of(NodeId id) const {
  if (id >= lost_weights_before_ || !nodes_[id].signature) return false;
  return std::ranges::any_of(nodes_[id].inputs(), [&](Operand input) {
    const Node& leaf = nodes_[input.node];
    return leaf.kind == Node::Kind::weights && leaf.source >= old_sources_;
  });
}

void Tape::unbind_weights(size_t first_source) {
  for (Source& source : std::span(sources_).subspan(first_source)) {
    if (!source.weights) continue;
    source.array = nullptr;
    nodes_[source.leaf.node].value = nullptr;
  }
  for (const Signature* signature : shared_signatures_) signature->only_node = no_node;
  shared_signatures_.clear();
  bound_sources_ = std::min(bound_sources_, first_source);
  snapshot_.reset();
}

void Tape::truncate(NodeId length) {
  for (NodeId id = NodeId(size()); id-- > length;) {
    if (!nodes_[id].signature) continue;
    operands_.rewind(nodes_[id].operands);
    NodeId& only_node = nodes_[id].signature->only_node;
    if (only_node == id) only_node = no_node;
  }
  while (!shared_signatures_.empty() && shared_signatures_.back()->only_node == no_node) {
    shared_signatures_.pop_back();
  }
  nodes_.truncate(length);
  lost_weights_before_ = std::min(lost_weights_before_, length);
  if (sources_.empty() || sources_.back().leaf.node < length) return;
  std::erase_if(sources_, [&](const Source& source) { return source.leaf.node >= length; });
  bound_sources_ = std::min(bound_sources_, sources_.size());
  old_sources_ = std::min(old_sources_, sources_.size());
  source_index_.clear();
  for (uint32_t index = 0; index < sources_.size(); ++index) index_source(index);
}

void Tape::restart() {
  sources_.clear();
  source_index_.clear();
  release_weights(true);
  nodes_.truncate(0);
  operands_.clear();
  work_ = constant_bytes_ = 0;
  has_repeated_parameters_ = false;
}

void Tape::replace_input(Ref input, std::shared_ptr<Array> array) {
  while (const Signature* signature = nodes_[input.node].signature) {
    const bool is_lookup = signature->primitive->reads_rows(signature->attributes);
    if (!is_lookup && !signature->is_identity) break;
    input = {nodes_[input.node].operands[is_lookup], signature->operands[is_lookup]};
  }
  Node& node = nodes_[input.node];
  if (!node.is_input()) {
    fail(Fault::type, "expected an input or a lookup");
  }
  if (array->type.size != node.size || array->type.dtype != input.type->dtype) {
    const Fault fault = array->type.dtype == input.type->dtype ? Fault::value : Fault::type;
    fail(fault, "expected ", node.size, " elements of ", dtype_name(input.type->dtype), ", got ",
         array->type.size, " of ", dtype_name(array->type.dtype));
  }
  if (node.kind == Node::Kind::literal) {
    std::memcpy(&node.literal, array->data(), array->type.bytes());
  } else {
    array = on_device(std::move(array), device_of(node));
    node.value = array->data<std::byte>();
    sources_[node.source].array = std::move(array);
  }
}

Ref Tape::whole_of(NodeId id) const {
  if (id >= size()) fail(Fault::index, "expected a node below ", size(), ", got ", id);
  const Node& node = nodes_[id];
  if (with_gradients && node.signature) return {{id, 0}, node.signature->result};
  if (node.kind == Node::Kind::constant) return sources_[node.source].leaf;
  fail(Fault::value, "expected an input, or a node of a graph that keeps its values");
}

const std::byte* Tape::read(Ref ref) const {
  const Node& node = nodes_[ref.node];
  if (!node.is_input()) refuse_placeholders();
  if (node.kind == Node::Kind::literal) return reinterpret_cast<const std::byte*>(&node.literal);
  return ref.type->device->read(node.value + ref.offset * item_size(ref.type->dtype),
                                ref.type->bytes());
}

void Tape::clear() {
  sources_ = std::vector<Source>();
  source_index_ = {};
  snapshot_.reset();
  shared_signatures_.clear();
  nodes_ = {};
  operands_ = {};
  signatures.clear();
}

}  // namespace plait

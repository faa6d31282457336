#pragma once

#include <cstring>

#include "graph/node.h"
#include "graph/signatures.h"
#include "memory/containers.h"
#include "values/weights.h"

namespace plait {

// The record of a graph's operations, in the order that they were written.
class Tape {
 public:
  // A leaf's storage: one of the two, or for a placeholder neither.
  struct Source {
    uint64_t hash() const;

    std::shared_ptr<Array> array;
    std::shared_ptr<Weights> weights;
    Ref leaf;
  };

  // `cast` is the primitive that converts an operand to the dtype that its user wants.
  Tape(bool with_gradients, Device& device, std::shared_ptr<const Primitive> cast)
      : with_gradients(with_gradients),
        device(device),
        signatures(with_gradients),
        cast_(std::move(cast)) {}

  template <class T>
  Ref literal(T value) {
    constexpr DType dtype = std::is_same_v<T, float>  ? DType::float32
                            : std::is_same_v<T, bool> ? DType::boolean
                                                      : DType::int64;
    int64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    return literal(dtype, bits);
  }
  Ref literal(DType dtype, int64_t bits) {
    const Type*& type = scalar_types_[size_t(dtype)];
    if (!type) type = signatures.intern(Type({}, dtype).on(device));
    return add_leaf(Node::Kind::literal, type, bits);
  }

  // An input of a function that is being traced. Nothing on this tape can be computed afterwards.
  Ref placeholder(const Type& type);
  // With `takes_gradient`, a backward pass reports it if anything flows into the leaf.
  Ref constant(const std::shared_ptr<Array>& array, bool takes_gradient = false);
  // A parameter that is used both frozen and not has a leaf for each.
  Ref parameter(const std::shared_ptr<Weights>& weights, bool by_rows, bool trains);
  // A leaf that borrows the value of a ready node, and takes no gradient.
  NodeId add_twin(NodeId id);

  struct Recorded {
    Ref first;
    uint32_t parts;
    bool is_view = false;  // Of operand 0.
  };
  // Adds an operation, or throws and leaves the tape fit for use.
  Recorded record(const std::shared_ptr<const Primitive>& primitive,
                  std::span<const int64_t> attributes, std::span<Ref> operands, Site site = {});

  // The next three do the same in a fraction of the time, for what a site has recorded before.

  // A tensor with all that recording asks of it, until the tape is next compacted.
  struct Input {
    Ref ref() const { return {{NodeId(place), uint32_t(place >> 32)}, type}; }
    // A word at a time, since a wider load would stall behind the stores that have just made it.
    void set(const Input& to) { place = to.place, type = to.type, node = to.node, word = to.word; }

    uint64_t place;  // The bits of its Operand.
    const Type* type;
    Node* node;
    uint64_t word;
  };
  [[gnu::always_inline]] Input input(Ref ref) const {
    Node& node = nodes_[ref.node];
    return {uint64_t{ref.offset} << 32 | ref.node, ref.type, &node, key_word(node, ref)};
  }
  // Null unless recording would just add a node with this signature. input_at(slot) is an Input.
  [[gnu::always_inline]] const Signature* recall(Site site, size_t count, auto input_at) const {
    const Signature* signature = signatures.recall(
        site, count,
        [&](size_t slot) __attribute__((always_inline)) { return input_at(slot).word; });
    if (!signature || signature->is_ordinary) return signature;
    if (count < 2 || !signature->is_ordinary_but_for_indices) return nullptr;
    const Node& index = *input_at(1).node;
    const bool fits =
        index.kind == Node::Kind::literal && uint64_t(index.literal) < signature->indices->length;
    const bool is_view = signature->view && input_at(0).node->kind != Node::Kind::table;
    return fits && !is_view ? signature : nullptr;
  }
  // Gives the node's first part.
  [[gnu::always_inline]] Input add_node(const Signature& signature, size_t count, auto input_at) {
    reserve();
    Operand* stored = operands_.allocate(count);
    bool needs_gradient = false;
#pragma GCC unroll 3
    for (size_t slot = 0; slot < count; ++slot) {
      const Input input = input_at(slot);
      stored[slot] = std::bit_cast<Operand>(input.place);
      needs_gradient |= input.node->needs_gradient;
      ++input.node->uses;
    }
    work_ += signature.work + 256;
    const size_t id = size();
    Node& node =
        nodes_.append_to_page({.signature = &signature,
                               .operands = stored,
                               .size = signature.elements,
                               .needs_gradient = bool(needs_gradient & signature.differentiable)});
    return {id, signature.result, &node, Signatures::Key::word(*signature.result, not_shared)};
  }

  // Gives the parameters' leaves their values, from the one snapshot that this tape reads.
  void bind_weights();
  const std::shared_ptr<WeightSnapshot>& snapshot();
  bool has_snapshot() const { return snapshot_ != nullptr; }
  // Reads the weights that another tape reads. This one must hold no snapshot.
  void share_snapshot(std::shared_ptr<WeightSnapshot> snapshot) { snapshot_ = std::move(snapshot); }
  // Lets go of the snapshot. If `renewable`, later work reads a new one; if not, it throws.
  void release_weights(bool renewable);
  // Gives later work a new snapshot, and new leaves. The leaves so far keep their values, which a
  // backward pass through their users needs. If it holds too many old weights already, the latest
  // leaves get the new values in place of that.
  void renew_weights();
  // Whether that has happened, and whether it has to some weights that a node was computed from.
  bool has_lost_weights() const { return lost_weights_before_ > 0; }
  bool has_lost_weights_of(NodeId id) const;
  // Whether some parameter has several leaves: old and new, frozen and not, or whole and by rows.
  bool has_repeated_parameters() const { return has_repeated_parameters_; }
  void require_weights() const;
  bool weights_ended() const { return weights_ended_; }

  size_t size() const { return nodes_.size(); }
  // At least the most nodes that it has had.
  size_t capacity() const { return nodes_.capacity(); }
  Node& operator[](NodeId id) const { return nodes_[id]; }
  const Paged<Node>& nodes() const { return nodes_; }
  const std::vector<Source>& sources() const { return sources_; }
  // Multiply-adds, or their worth, recorded so far.
  size_t work() const { return work_; }
  // The size of the constants that it holds.
  size_t constant_bytes() const { return constant_bytes_; }

  // Drops the nodes from `length` on, whose values must have been given back.
  void truncate(NodeId length);
  // Drops every node, and keeps the signatures.
  void restart();
  Ref whole_of(NodeId id) const;
  // Gives a constant, or a lookup's index, other elements of the same number and dtype.
  void replace_input(Ref input, std::shared_ptr<Array> array);
  // A tensor's elements in the host's memory, until this thread's next read. It must be ready.
  const std::byte* read(Ref ref) const;
  // If the tensor is a copy of an input on another device, gives that input. Otherwise gives `ref`.
  Ref origin(Ref ref) const;
  // Not for a literal, which is on no device.
  Device& device_of(const Node& node) const {
    if (node.signature) return *node.signature->device;
    if (node.kind == Node::Kind::result) return *find_device(node.buffer.device);
    return *sources_[node.source].leaf.type->device;
  }
  // Frees everything but the types.
  void clear();

  const bool with_gradients;
  Device& device;  // Where operations run unless their operands are elsewhere.
  Precision precision = Precision::float32;  // Of products.
  Signatures signatures;
  // Off for a trace, whose operations are placed each time that they are recorded in a graph.
  bool places_operations = true;
  bool has_views = false;  // Of anything that is not shared.

  // Calls remove(node) for each pending node from `first` on that was bypassed, as `weight.T` is by
  // a product, and that nothing else needs. Those nodes are no longer shared.
  void take_bypassed(NodeId first, auto remove) {
    for (size_t at = shared_signatures_.size(); at-- > 0;) {
      const Signature& signature = *shared_signatures_[at];
      if (signature.only_node < first) break;
      if (!signature.is_bypassed || signature.only_node == no_node) continue;
      Node& node = nodes_[signature.only_node];
      if (node.state != Node::State::pending || node.handles > 0 || node.uses > 0) continue;
      --nodes_[node.operands[0].node].uses;
      remove(node);
      signature.only_node = no_node;
      shared_signatures_.erase(shared_signatures_.begin() + at);
    }
  }

 private:
  friend class Compaction;

  [[gnu::always_inline]] Ref add_leaf(Node::Kind kind, const Type* type, int64_t bits = 0) {
    reserve();
    nodes_.append_to_page(
        {.literal = bits, .size = uint32_t(type->size), .kind = kind, .state = Node::State::ready});
    return {Operand::start_of(NodeId(nodes_.size() - 1)), type};
  }
  void refuse_placeholders() const;
  void unbind_weights(size_t first_source);
  void reserve() {
    if (nodes_.is_between_pages()) grow();
  }
  [[gnu::noinline]] void grow();
  void index_source(uint32_t index);
  Ref source_leaf(const void* storage, Node::Kind kind, bool needs_gradient, const Type& type,
                  auto make_source);
  static SharedId shared_id_of(const Node& node, const Ref& operand) {
    const bool shared = node.is_shared() && node.size == operand.type->size;
    return shared ? node.shared_id(operand.node) : not_shared;
  }
  static uint64_t key_word(const Node& node, const Ref& operand) {
    return Signatures::Key::word(*operand.type, shared_id_of(node, operand));
  }
  Recorded record_with(Signature& signature, std::span<Ref> operands);
  Signature& signature_for(const std::shared_ptr<const Primitive>& primitive,
                           std::span<const int64_t> attributes, std::span<Ref> operands);
  std::shared_ptr<const Primitive> bypass_producer(const Primitive& primitive,
                                                   std::span<Ref> operands);
  [[gnu::noinline]] Ref convert(Ref ref, DType dtype);
  [[gnu::noinline]] Recorded record_placed(const Signature& given, std::span<Ref> operands);
  Device& choose_device(std::span<const Ref> operands) const;
  Ref move_to(Ref ref, Device& target);
  std::optional<Ref> view(const Signature& signature, std::span<Ref> operands);
  void share(NodeId id, Signature& signature);
  NodeId add_or_share(Signature& signature, std::span<Ref> operands);

  std::shared_ptr<const Primitive> cast_;
  Paged<Node> nodes_;
  Stack<Operand> operands_;
  std::vector<Source> sources_;
  HashIndex source_index_;
  std::vector<const Signature*> shared_signatures_;  // Those that may have an `only_node`.
  size_t constant_bytes_ = 0;
  size_t bound_sources_ = 0;
  size_t old_sources_ = 0;  // Those that `renew_weights` has kept.
  NodeId lost_weights_before_ = 0;
  bool renewed_ = false;
  bool has_repeated_parameters_ = false;
  std::shared_ptr<WeightSnapshot> snapshot_;
  bool weights_ended_ = false;
  std::array<const Type*, 3> scalar_types_{};
  std::vector<uint64_t> key_words_;
  size_t work_ = 0;
  bool has_placeholders_ = false;
};

}  // namespace plait

#pragma once

#include <cstring>

#include "graph/signatures.h"
#include "memory/containers.h"
#include "values/weights.h"

namespace plait {

struct Node {
  enum class Kind : uint8_t { computed, literal, constant, weights, table };
  enum class State : uint8_t { pending, ready, failed };

  std::byte* value = nullptr;
  const Signature* signature = nullptr;  // Null for a leaf.
  union {
    uint32_t first_operand;  // Computed.
    uint32_t source;         // A constant, weights or a table.
    int64_t literal;
  };
  uint32_t size = 0;     // In elements.
  uint32_t readers = 0;  // Tensors and pending nodes that may read it; kept only without gradients.
  Kind kind = Kind::computed;
  State state = State::pending;
  bool needs_gradient = false;
  bool shared = false;  // Made from parameters alone, and so the same for every example.
  uint8_t shared_depth = 0;
};

// Consecutive elements of a node. Reshapes and plain slices are such views, and cost no node.
struct Operand {
  NodeId node;
  uint32_t offset;
};

struct Ref : Operand {
  const Type* type;
};

// The record of a graph's operations, in the order that they were written.
class Tape {
 public:
  // A leaf's storage: one of the two.
  struct Source {
    std::shared_ptr<Array> array;
    std::shared_ptr<Weights> weights;
    Ref leaf;
  };

  explicit Tape(bool with_gradients) : with_gradients(with_gradients) {}

  template <class T>
  Ref literal(T value) {
    constexpr DType dtype = std::is_same_v<T, float>  ? DType::float32
                            : std::is_same_v<T, bool> ? DType::boolean
                                                      : DType::int64;
    const Type*& type = scalar_types_[size_t(dtype)];
    if (!type) type = signatures.intern(Type({}, dtype));
    const Ref ref = add_leaf(Node::Kind::literal, type);
    Node& node = nodes_[ref.node];
    std::memcpy(&node.literal, &value, sizeof value);
    node.value = reinterpret_cast<std::byte*>(&node.literal);
    return ref;
  }

  Ref constant(const std::shared_ptr<Array>& array);
  Ref parameter(const std::shared_ptr<Weights>& weights, bool by_rows);

  struct Recorded {
    Ref first;
    size_t parts;
  };
  // Adds an operation, or throws and leaves the tape fit for use.
  Recorded record(const std::shared_ptr<const Primitive>& primitive,
                  std::span<const int64_t> attributes, std::span<Ref> operands);

  // Gives the parameters' leaves their values, from the one snapshot that this tape reads.
  void bind_weights();
  Snapshot& snapshot();
  // Lets go of the snapshot. If `renewable`, later work reads a new one; if not, it throws.
  void release_weights(bool renewable);
  void require_weights() const;
  bool weights_ended() const { return weights_ended_; }

  size_t size() const { return nodes_.size(); }
  Node& operator[](NodeId id) const { return nodes_[id]; }
  const Operand& operand(const Node& node, size_t slot) const {
    return operands_[node.first_operand + slot];
  }
  template <class Visit>
  void for_each_operand(const Node& node, Visit visit) const {
    for (size_t slot = 0, count = node.signature->operands.size(); slot < count; ++slot) {
      visit(operand(node, slot).node);
    }
  }
  size_t operand_count_from(NodeId first) const {
    while (first < size() && !nodes_[first].signature) ++first;
    return first < size() ? operands_.size() - nodes_[first].first_operand : 0;
  }
  const std::vector<Source>& sources() const { return sources_; }
  // Multiply-adds, or their worth, recorded so far.
  size_t work() const { return work_; }

  // Drops the nodes from `length` on, whose values must have been given back.
  void truncate(NodeId length);
  Ref whole_of(NodeId id) const;
  // Gives a constant, or a lookup's index, other elements of the same number and dtype.
  void replace_input(Ref input, std::shared_ptr<Array> array);
  // Frees everything but the types.
  void clear();

  const bool with_gradients;
  Signatures signatures;

 private:
  Ref add_leaf(Node::Kind kind, const Type* type) {
    reserve(0);
    nodes_.append(
        {.literal = 0, .size = uint32_t(type->size), .kind = kind, .state = Node::State::ready});
    return {{NodeId(nodes_.size() - 1), 0}, type};
  }
  void reserve(size_t operand_count) {
    if (!nodes_.has_room(1) || !operands_.has_room(operand_count)) grow(operand_count);
  }
  void grow(size_t operand_count);
  void index_source(uint32_t index);
  Ref source_leaf(const void* storage, Node::Kind kind, const Type& type, auto make_source);
  Signature& signature_for(const std::shared_ptr<const Primitive>& primitive,
                           std::span<const int64_t> attributes, std::span<Ref> operands);
  Ref convert(Ref ref, DType dtype);
  std::optional<Ref> view(const Signature& signature, std::span<Ref> operands);
  void share(Node& node, NodeId id, Signature& signature);
  NodeId add_node(Signature& signature, std::span<const Ref> operands);

  Paged<Node> nodes_;
  Paged<Operand> operands_;
  std::vector<Source> sources_;
  HashIndex source_index_;
  size_t bound_sources_ = 0;
  std::optional<Snapshot> snapshot_;
  bool weights_ended_ = false;
  std::array<const Type*, 3> scalar_types_{};
  std::vector<uint64_t> key_words_;
  size_t work_ = 0;
};

// Throws unless all of the signature's indices, at `indices`, are within its bounds.
void check_indices(const Signature& signature, const std::byte* indices);

}  // namespace plait

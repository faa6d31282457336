#pragma once

#include <bit>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "values/type.h"

namespace plait {

class Batch;
class Primitive;

using NodeId = uint32_t;
inline constexpr NodeId no_node = UINT32_MAX;

// Attributes are integers, so a float travels as the bits of its double.
inline int64_t float_attribute(double value) { return std::bit_cast<int64_t>(value); }
inline float attribute_float(int64_t bits) { return float(std::bit_cast<double>(bits)); }

// How a profile names a signature, which it outlives.
struct TraceLabel {
  std::string primitive, shapes;
  size_t flops;  // Of one node, if it is a product.
};

// What the nodes of one batch have in common: a primitive, its attributes, the operands' types
// and any parameters among them. It is worked out once, and a node only points to it.
struct Signature {
  const Shape& shape(size_t slot) const { return operands[slot]->shape; }
  size_t size(size_t slot) const { return operands[slot]->size; }
  void expect(size_t least_operands, size_t most_operands, size_t attribute_count) const;

  template <class Plan>
  void set_plan(Plan plan) {
    stored_plan = std::make_shared<Plan>(std::move(plan));
  }
  template <class Plan>
  const Plan& plan() const {
    return *static_cast<const Plan*>(stored_plan.get());
  }

  // Given by the tape.
  std::shared_ptr<const Primitive> primitive;
  std::vector<int64_t> attributes;
  std::vector<const Type*> operands;
  std::vector<NodeId> shared;  // By slot: the one node that is there throughout, or no_node.

  // Set by Primitive::infer, where the default does not hold.
  bool differentiable = true;
  bool gains_from_batching = false;
  bool pure = true;          // The same operands always give the same result.
  size_t parts = 1;          // Results of the one type, end to end.
  size_t scratch = 0;        // Floats after them, which forward leaves for backward.
  size_t work = 0;           // Multiply-adds, if more than a few an element.
  bool defers = false;       // Part of backward is in backward_deferred.
  size_t deferred_rows = 0;  // If not 0, that waits for about 256 of these.
  // Set if all other operands are shared, and the work is worth sparing when this one repeats.
  std::optional<size_t> only_varying_slot;
  struct Bounds {
    int64_t low, high;
  };
  std::optional<Bounds> index_bounds;  // Operand 1 holds indices, with low <= index < high.
  // The result is the part of operand 0 that starts at offset + index * stride, and needs no node.
  struct View {
    size_t offset, stride;
  };
  std::optional<View> view;
  std::shared_ptr<const void> stored_plan;

  // Set by the tape afterwards.
  uint32_t id = 0;
  const Type* result = nullptr;
  size_t bytes = 0;
  NodeId only_node = no_node;  // If all operands are shared, one node serves the whole graph.
  bool meets_lookups = false;  // Some node's only varying operand is picked by an index.
  mutable std::shared_ptr<const TraceLabel> label;
};

// One kind of operation, whole: its shape rule, and its forward and backward over a batch.
class Primitive {
 public:
  explicit Primitive(std::string name) : name(std::move(name)) {}
  virtual ~Primitive() = default;

  // What an operand is converted to first. `common` is the highest dtype among the operands.
  virtual DType operand_dtype(size_t /*slot*/, DType /*given*/, DType /*common*/) const {
    return DType::float32;
  }
  virtual bool has_float_attributes() const { return false; }
  // Whether a parameter in slot 0 is read by rows alone, and so gets a sparse gradient.
  virtual bool reads_rows(std::span<const int64_t> /*attributes*/) const { return false; }

  // Checks the operands, fills in the signature, and gives the type of the result.
  virtual Type infer(Signature& signature) const = 0;
  virtual void forward(Batch& batch) const = 0;
  virtual void backward(Batch&) const {}
  // The share of backward that is best done over many batches at once.
  virtual void backward_deferred(Batch&) const {}

  const std::string name;
};

}  // namespace plait

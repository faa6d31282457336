#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "values/type.h"

namespace plait {

class Batch;
class Primitive;
struct TraceLabel;

using NodeId = uint32_t;
inline constexpr NodeId no_node = UINT32_MAX;

// Names a shared node: by its id if it is computed, and a parameter by its place among the tape's
// sources. That place seldom depends on the example, so a reused tape finds its old signatures.
using SharedId = uint32_t;
inline constexpr SharedId first_parameter_id = 1u << 31, not_shared = UINT32_MAX;

// The nodes that may run in one batch: those of one primitive, dtype and batch key.
struct BatchClass {
  uint32_t id;
  const Primitive* primitive;
  uint64_t key;
  DType operand_dtype, result_dtype;
  const Device *operand_device, *result_device;
  mutable std::shared_ptr<const TraceLabel> label;
};

// A primitive with its attributes, its operands' types, and any shared nodes among them. What
// follows from those is worked out once, and a node only points to it.
struct Signature {
  const Shape& shape(size_t slot) const { return operands[slot]->shape; }
  size_t size(size_t slot) const { return operands[slot]->size; }
  SharedId shared(size_t slot) const { return SharedId(words[slot] >> 32); }
  bool is_shared(size_t slot) const { return shared(slot) != not_shared; }
  bool gives_shared() const { return pure && unshared_count == 0; }
  void expect_operands(size_t least, size_t most) const;

  // A plan is whatever the primitive works out for its own use.
  template <class Plan>
  void set_plan(Plan plan) {
    stored_plan = std::make_shared<Plan>(std::move(plan));
  }
  template <class Plan>
  const Plan& plan() const {
    return *static_cast<const Plan*>(stored_plan.get());
  }

  // Given by the tape.
  uint32_t arity = 0;
  std::shared_ptr<const Primitive> primitive;
  std::vector<const Type*> operands;
  std::vector<int64_t> attributes;
  std::vector<uint64_t> words;  // By slot: the shared node, and below it the id of the type.
  uint32_t unshared_count = 0;
  // The slots outside this range hold parameters, which wait for nothing and are alike in all
  // nodes.
  uint32_t first_varying = 0, end_of_varying = 0;
  // Whether some shared operand is computed from parameters, and is not one itself.
  bool shares_computed_operand = false;
  bool with_gradients = true;  // Otherwise nothing need be saved for backward.
  bool mixed_devices = false;  // Then the operands are copied first, unless this is that copy.

  // Set by Primitive::infer, where the default does not hold.
  Device* device = nullptr;  // Where it runs. The default is where operand 0 is.
  bool is_transfer = false;  // It copies operand 0 from one device to another.
  bool differentiable = true;
  bool pure = true;          // The same operands always give the same result.
  bool is_identity = false;  // The result has the value of operand 0.
  bool fusable = false;      // The primitive is an Elementwise, and computes in float32.
  // How much the operation gains from a larger batch. The scheduler runs what gains least first, so
  // that the rest can gather.
  enum class Gain : uint8_t { none, some, much } gain = Gain::none;
  uint64_t batch_key = 0;    // What the members of a batch must have in common. Shapes need not be.
  size_t parts = 1;          // Results of the one type, end to end.
  size_t saved = 0;          // Floats after them, which forward leaves for backward.
  size_t steps = 1;          // A recurrence reads its weights once in each.
  size_t work = 0;           // Multiply-adds, if more than a few an element.
  bool is_product = false;   // Then part of its backward is in backward_deferred.
  size_t deferred_rows = 0;  // If not 0, that part waits for more rows than these.
  // For a product whose operands are all shared but one: that one.
  std::optional<size_t> only_varying_slot;
  struct Indices {
    size_t length;
    bool wraps;  // Whether negative ones count from the end.
  };
  std::optional<Indices> indices;  // Operand 1 holds indices into an axis.
  // The result is the part of operand 0 that starts at offset + index * stride, and needs no node.
  struct View {
    size_t offset, stride;
  };
  std::optional<View> view;
  std::shared_ptr<const void> stored_plan;

  // Set by the tape afterwards.
  const Type* result = nullptr;
  const BatchClass* batch_class = nullptr;
  size_t bytes = 0;
  uint32_t elements = 0;     // Of all the parts.
  bool is_ordinary = false;  // Recording it just adds a node: no check, view, copy or sharing.
  bool is_ordinary_but_for_indices = false;
  mutable NodeId only_node = no_node;  // If all operands are shared, one node serves the graph.
  mutable bool is_bypassed = false;    // A user of that node has read its operand instead.
  mutable bool is_reused = false;      // That node has served more than one call.

  // What the passes have made of it so far, when they combined it with another.
  struct Combination {
    size_t slot;
    const Signature* other;
    const Signature* result;  // Null if the two cannot be combined.
  };
  mutable std::vector<Combination> combinations;
};

// One kind of operation: its shape rule, and its forward and backward as commands for a batch.
class Primitive {
 public:
  // The last attribute's name starts with a star if it stands for any number of them.
  explicit Primitive(std::string name, std::vector<std::string> attribute_names = {})
      : name(std::move(name)), attribute_names(std::move(attribute_names)) {}
  virtual ~Primitive() = default;

  // What an operand is converted to first. `common` is the highest dtype among the operands.
  virtual DType operand_dtype(size_t /*slot*/, DType /*given*/, DType /*common*/) const {
    return DType::float32;
  }
  // Whether a parameter in slot 0 is read by rows alone, and so gets a sparse gradient.
  virtual bool reads_rows(std::span<const int64_t> /*attributes*/) const { return false; }
  // Whether it reads this narrow operand as it is stored. Otherwise it gets a float32 copy.
  virtual bool reads_narrow(size_t /*slot*/, std::span<const int64_t> /*attributes*/,
                            std::span<const Type* const> /*operands*/) const {
    return false;
  }

  // A primitive that gives the same result from the operand of `producer`, in place of its result,
  // which is the last operand here. Or null.
  virtual std::shared_ptr<const Primitive> absorbing(const Signature& /*producer*/,
                                                     const Type& /*first_operand*/) const {
    return nullptr;
  }

  // Checks the operands, fills in the signature, and gives the type of the result.
  virtual Type infer(Signature& signature) const = 0;
  virtual void forward(Batch& batch) const = 0;
  virtual void backward(Batch&) const {}
  // The share of backward that is best done over many batches at once.
  virtual void backward_deferred(Batch&) const {}
  // One result may be computed from another, as an LSTM's state is from its cell. After backward,
  // this adds what flows that way to the gradient that the other has had from its users.
  virtual void complete_gradients(Batch&) const {}

  bool takes_any_number_of_attributes() const {
    return !attribute_names.empty() && attribute_names.back()[0] == '*';
  }
  size_t named_attribute_count() const {
    return attribute_names.size() - takes_any_number_of_attributes();
  }

  const std::string name;
  const std::vector<std::string> attribute_names;
};

}  // namespace plait

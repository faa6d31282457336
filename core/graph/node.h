#pragma once

#include <bit>

#include "graph/primitive.h"

namespace plait {

// Consecutive elements of a node. Reshapes and plain slices are such views, and cost no node.
struct alignas(8) Operand {
  // Made as one word, since a load of both halves would stall behind two narrow stores.
  static Operand start_of(NodeId node) { return std::bit_cast<Operand>(uint64_t{node}); }
  static_assert(std::endian::native == std::endian::little);
  bool operator==(const Operand&) const = default;

  NodeId node;
  uint32_t offset;
};

// A tensor on a tape.
struct Ref : Operand {
  const Type* type;
};

struct Node {
  enum class Kind : uint8_t {
    computed,
    result,       // It was computed, and compaction has kept only its value.
    literal,      // One number, which the node itself holds.
    constant,     // An Array.
    weights,      // A parameter that is used whole.
    placeholder,  // An input of a function that is being traced.
    table,        // A parameter that is read by rows.
  };
  enum class State : uint8_t {
    pending,
    ready,
    failed,
    removed,  // A pass has moved its work into another node.
  };

  static constexpr size_t most_parts = 32;  // Each has a bit in `reached_parts`.

  std::span<Operand> inputs() const { return {operands, signature->arity}; }
  // Those that may be other than parameters.
  std::span<Operand> varying_inputs() const {
    return {operands + signature->first_varying, operands + signature->end_of_varying};
  }
  bool is_input() const { return kind == Kind::literal || kind == Kind::constant; }
  bool is_computed() const { return signature || kind == Kind::result; }
  // Whether it is made from parameters alone, and so is the same for every example.
  bool is_shared() const { return shared_depth > 0; }
  SharedId shared_id(NodeId own) const { return signature ? own : first_parameter_id + source; }

  // Whether anything has flowed into that part, of a node that has a gradient.
  bool is_reached(size_t part) const {
    return !signature || signature->parts == 1 || size == 0 || (reached_parts >> part & 1);
  }
  // Null unless anything has flowed into the part that holds this element.
  const float* gradient_at(uint32_t offset) const {
    const size_t part = signature && size > 0 ? offset / signature->result->size : 0;
    return gradient && is_reached(part) ? gradient + offset : nullptr;
  }

  std::byte* value = nullptr;            // On the device. A literal and a table have none.
  const Signature* signature = nullptr;  // Null unless it is computed.
  union {
    Operand* operands;
    uint32_t source;  // For a constant or a parameter: its place among the tape's sources.
    int64_t literal;
    struct {
      uint64_t bytes : 56, device : 8;
    } buffer;  // For a result: its size, and its device's number.
  };
  union {
    float* gradient = nullptr;  // During a backward pass.
    Operand moved_to;           // Where the value of a removed node now is.
  };
  uint32_t size = 0;  // In elements.
  union {
    uint32_t uses = 0;  // By other nodes. Without gradients, only by those that have yet to run.
    // While a node of several parts has a gradient: a bit for each part that has been written.
    // That spoils `uses`, which with gradients only the passes read, and they have seen the node.
    uint32_t reached_parts;
  };
  uint32_t handles = 0;  // Tensors that the user holds.
  Kind kind = Kind::computed;
  State state = State::pending;
  bool needs_gradient = false;
  uint8_t shared_depth = 0;
};

}  // namespace plait

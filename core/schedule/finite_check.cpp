#include "schedule/finite_check.h"

#include <cmath>

#include "base/error.h"

namespace plait {
namespace {

// The kinds of number, from the least alarming to the most.
enum Finding { finite, minus_infinity, infinity, not_a_number };
constexpr const char* finding_names[] = {"", "minus infinity", "infinity", "NaN"};

Finding worst_of(std::span<const float> values) {
  Finding worst = finite;
  for (float value : values) {
    if (std::isnan(value)) return not_a_number;
    if (std::isinf(value)) worst = std::max(worst, value > 0 ? infinity : minus_infinity);
  }
  return worst;
}

}  // namespace

void FiniteCheck::check_values(std::string origin) {
  const size_t first = origins_.size();
  origins_.resize(tape_.size(), origin);
  for (size_t id = first; id < tape_.size(); ++id) check_value(NodeId(id));
}

void FiniteCheck::check_value(NodeId id) const {
  const Node& node = tape_[id];
  if (!node.signature || node.signature->result->dtype != DType::float32) return;
  const Finding found = worst_of(read(node, node.value, node.size));
  if (found == finite) return;
  bool inherited = false;
  for (size_t slot = 0; slot < node.inputs().size(); ++slot) {
    // A row of a table is not at hand, but a lookup can only pass on what it finds there.
    inherited |= tape_[node.inputs()[slot].node].kind == Node::Kind::table ||
                 worst_of(read_operand(node, slot)) == found;
  }
  // Minus infinity that the user put in is a mask.
  if (inherited && found == minus_infinity) return;
  fail(Fault::arithmetic, "[check_finite] expected finite values, got ", finding_names[found],
       inherited ? " in an input or a parameter of " : " from ", describe(id));
}

void FiniteCheck::check_gradients(NodeId id) const {
  const Node& node = tape_[id];
  for (size_t slot = 0; slot < node.inputs().size(); ++slot) {
    const Operand operand = node.inputs()[slot];
    const float* gradient = tape_[operand.node].gradient_at(operand.offset);
    if (!gradient) continue;
    const Finding found = worst_of(read(tape_[operand.node], gradient, node.signature->size(slot)));
    if (found == finite) continue;
    fail(Fault::arithmetic, "[check_finite] expected finite gradients, got ", finding_names[found],
         " from the backward pass of ", describe(id));
  }
}

std::span<const float> FiniteCheck::read_operand(const Node& node, size_t slot) const {
  const Ref ref{node.inputs()[slot], node.signature->operands[slot]};
  const Node& input = tape_[ref.node];
  const bool has_value = input.value || input.kind == Node::Kind::literal;
  if (!has_value || ref.type->dtype != DType::float32 || ref.type->storage != Storage::plain) {
    return {};
  }
  return {reinterpret_cast<const float*>(tape_.read(ref)), ref.type->size};
}

std::span<const float> FiniteCheck::read(const Node& owner, const void* floats,
                                         size_t count) const {
  if (!floats) return {};
  return {
      reinterpret_cast<const float*>(tape_.device_of(owner).read(floats, count * sizeof(float))),
      count};
}

std::string FiniteCheck::describe(NodeId id) const {
  return tape_[id].signature->primitive->name + (id < origins_.size() ? ", " + origins_[id] : "");
}

}  // namespace plait

#include "schedule/repeats.h"

namespace plait {

Repeats::Input Repeats::input_of(const Tape& tape, NodeId member, size_t slot) {
  const Operand operand = tape.operand(tape[member], slot);
  const Node& lookup = tape[operand.node];
  if (!lookup.signature || !lookup.signature->index_bounds) return {};
  const Node &table = tape[tape.operand(lookup, 0).node],
             &index = tape[tape.operand(lookup, 1).node];
  if (table.kind != Node::Kind::table || index.kind != Node::Kind::literal) return {};
  return {lookup.signature, index.literal, operand.offset, member,
          lookup.value + operand.offset * sizeof(float)};
}

std::span<const NodeId> Repeats::sift(const Tape& tape, std::span<const NodeId> members) {
  found.clear();
  const Signature& signature = *tape[members[0]].signature;
  if (!signature.meets_lookups || members.size() < 4) return members;
  const size_t slot = *signature.only_varying_slot, bytes = signature.operands[slot]->bytes();
  distinct_.clear();
  seen_.clear();
  for (NodeId member : members) {
    const Input input = input_of(tape, member, slot);
    if (!input.lookup) {
      distinct_.push_back(member);
      continue;
    }
    if (seen_.empty()) seen_.resize(std::bit_ceil(2 * members.size()));
    // A step may have changed the row between two evaluations, so the values are compared too.
    const auto same = [&](const Input& other) {
      return other.lookup == input.lookup && other.row == input.row &&
             other.offset == input.offset && std::memcmp(other.value, input.value, bytes) == 0;
    };
    const size_t mask = seen_.size() - 1;
    size_t at = hash_step(hash_step(input.lookup->id, input.offset), input.row) & mask;
    while (seen_[at].lookup && !same(seen_[at])) at = (at + 1) & mask;
    if (seen_[at].lookup) {
      found.push_back({member, seen_[at].member});
    } else {
      seen_[at] = input;
      distinct_.push_back(member);
    }
  }
  return distinct_;
}

}  // namespace plait

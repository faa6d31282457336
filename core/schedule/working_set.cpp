#include "schedule/working_set.h"

namespace plait {
namespace {

// An average batch may write this much. Its operands and its results then fit in a core's own
// cache, and what the batch costs to start is already small beside its work.
constexpr size_t bytes_per_batch = 128 << 10;

// The size of the weights that a batch reads whole, and so would read again in each run.
size_t weight_bytes(const Tape& tape, std::span<const NodeId> batch) {
  const Signature& signature = *tape[batch[0]].signature;
  size_t bytes = 0;
  for (size_t slot = 0; (signature.is_product || signature.steps > 1) && slot < signature.arity;
       ++slot) {
    if (signature.is_shared(slot)) bytes += signature.operands[slot]->bytes();
  }
  return bytes;
}

}  // namespace

std::vector<NodeId> cuts_for_cache(const Tape& tape, const NodeList& nodes,
                                   const Schedule& schedule) {
  // With gradients no buffer is reused, and an accelerator wants the largest batches it can get.
  if (tape.with_gradients || &tape.device != &host()) return {};
  const auto bytes_of = [&](size_t at) { return tape[nodes[at]].signature->bytes; };
  size_t total = 0, allowed = 0;
  for (size_t at = 0; at < nodes.size(); ++at) total += bytes_of(at);
  for (std::span<const NodeId> batch : schedule.batches) {
    size_t steps = 1;
    for (NodeId id : batch) steps = std::max(steps, tape[id].signature->steps);
    allowed += steps * (bytes_per_batch + 2 * weight_bytes(tape, batch));
  }
  // No run should have less than a node for each batch.
  const size_t runs =
      allowed == 0 ? 0 : std::min(total / allowed, nodes.size() / schedule.batches.size());
  if (runs < 2) return {};

  // A run ends where an example may start: at a node that uses none of the listed ones, but for
  // those that many examples have in common, such as a query.
  constexpr size_t many_uses = 8;
  const auto is_start = [&](size_t at) {
    return std::ranges::all_of(tape[nodes[at]].inputs(), [&](Operand input) {
      return !nodes.contains(input.node) || tape[input.node].uses >= many_uses;
    });
  };
  std::vector<NodeId> ends;
  for (size_t at = 0, written = 0; at < nodes.size(); written += bytes_of(at++)) {
    if (written < total / runs || !is_start(at)) continue;
    ends.push_back(nodes[at]);
    written = 0;
  }
  if (!ends.empty()) ends.push_back(NodeId(tape.size()));
  return ends;
}

}  // namespace plait

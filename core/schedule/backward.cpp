#include "schedule/backward.h"

#include "schedule/batch.h"

namespace plait {
namespace {

// With this many rows a weight's gradient runs at full speed, and waiting only costs memory.
constexpr size_t enough_rows = 256;

// The nodes of one signature whose deferred work is still to do.
struct Deferred {
  std::vector<NodeId> nodes;
  size_t batches_left = 0;
};

}  // namespace

std::vector<Gradient> run_backward(Tape& tape, const Schedule& schedule, Ref loss,
                                   std::shared_ptr<Pool> pool) {
  GradientStore gradients(tape, std::move(pool));
  if (const Sink seed = gradients.sink(loss, 1); seed.data) *seed.data = 1;

  std::vector<Deferred> deferred(tape.signatures.size());
  for (std::span<NodeId> nodes : schedule.batches) {
    ++deferred[tape[nodes[0]].signature->id].batches_left;
  }
  for (auto nodes = schedule.batches.rbegin(); nodes != schedule.batches.rend(); ++nodes) {
    const Signature& signature = *tape[nodes->front()].signature;
    auto& [reached, batches_left] = deferred[signature.id];
    const size_t earlier = reached.size();
    for (NodeId id : *nodes) {
      if (gradients.of(id)) reached.push_back(id);
    }
    if (reached.size() > earlier) {
      Batch batch(tape, std::span(reached).subspan(earlier), &gradients);
      signature.primitive->backward(batch);
    }
    // A signature's last batch comes before the backward of any node that its members share.
    const size_t rows = reached.size() * signature.deferred_rows;
    const bool can_wait = --batches_left > 0 && rows > 0 && rows < enough_rows;
    if (can_wait || reached.empty()) continue;
    Batch batch(tape, reached, &gradients);
    signature.primitive->backward_deferred(batch);
    for (NodeId id : reached) gradients.recycle(id);
    reached.clear();
  }
  return gradients.collect();
}

}  // namespace plait

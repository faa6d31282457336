#include "schedule/backward.h"

#include <utility>

#include "base/float_mode.h"
#include "schedule/batch.h"
#include "schedule/trace.h"

namespace plait {
namespace {

// With this many rows a weight's gradient runs at full speed, and waiting only costs memory.
constexpr size_t enough_rows = 256;

// The nodes of one signature whose deferred work is still to do.
struct Deferred {
  std::vector<NodeId> nodes;
  size_t batches_left = 0;
};

// The gradient of `kept` stays in the store, and flows no further.
void flow_back(Tape& tape, const Schedule& schedule, Ref loss, GradientStore& gradients,
               NodeId kept = no_node) {
  FlushDenormals flush;
  if (const Sink seed = gradients.sink(loss, 1); seed.data) *seed.data = 1;

  Batch::Links links;
  std::vector<Deferred> deferred(tape.signatures.size());
  for (std::span<NodeId> nodes : schedule.batches) {
    ++deferred[tape[nodes[0]].signature->id].batches_left;
  }
  for (auto nodes = schedule.batches.rbegin(); nodes != schedule.batches.rend(); ++nodes) {
    const Signature& signature = *tape[nodes->front()].signature;
    auto& [reached, batches_left] = deferred[signature.id];
    const size_t earlier = reached.size();
    for (NodeId id : *nodes) {
      if (gradients.of(id) && id != kept) reached.push_back(id);
    }
    if (reached.size() > earlier) {
      const Timed timed("backward", &signature, reached.size() - earlier);
      Batch batch(tape, std::span(reached).subspan(earlier), links, &gradients);
      signature.primitive->backward(batch);
    }
    // A signature's last batch comes before the backward of any node that its members share.
    const size_t rows = reached.size() * signature.deferred_rows;
    const bool can_wait = --batches_left > 0 && rows > 0 && rows < enough_rows;
    if (can_wait || reached.empty()) continue;
    if (signature.defers) {
      const Timed timed("weight gradient", &signature, reached.size());
      Batch batch(tape, reached, links, &gradients);
      signature.primitive->backward_deferred(batch);
    }
    for (NodeId id : reached) gradients.recycle(id, signature);
    reached.clear();
  }
}

// For a scope, gradients are needed for one node and for what depends on it, and for no other.
class OnlyNeeding {
 public:
  OnlyNeeding(Tape& tape, NodeId target) : tape_(tape), before_(tape.size()) {
    for (NodeId id = 0; id < tape.size(); ++id) {
      Node& node = tape[id];
      before_[id] = std::exchange(node.needs_gradient, id == target);
      if (!node.signature || !node.signature->differentiable) continue;
      tape.for_each_operand(
          node, [&](NodeId input) { node.needs_gradient |= tape[input].needs_gradient; });
    }
  }
  ~OnlyNeeding() {
    for (NodeId id = 0; id < tape_.size(); ++id) tape_[id].needs_gradient = before_[id];
  }

 private:
  Tape& tape_;
  Buffer<bool> before_;
};

}  // namespace

std::vector<Gradient> parameter_gradients(Tape& tape, const Schedule& schedule, Ref loss,
                                          std::shared_ptr<Pool> pool) {
  GradientStore gradients(tape, std::move(pool));
  flow_back(tape, schedule, loss, gradients);
  const Timed timed("collecting gradients");
  return gradients.collect();
}

std::shared_ptr<Array> tensor_gradient(Tape& tape, const Schedule& schedule, Ref loss, Ref target,
                                       std::shared_ptr<Pool> pool) {
  const Type type(target.type->shape);
  if (target.type->dtype != DType::float32) return Array::zeros(type);
  GradientStore gradients(tape, std::move(pool));
  const OnlyNeeding needing(tape, target.node);
  flow_back(tape, schedule, loss, gradients, target.node);
  const float* found = gradients.of(target.node);
  return found ? Array::copy_of(type, found + target.offset) : Array::zeros(type);
}

}  // namespace plait

#include "schedule/backward.h"

#include <utility>

#include "base/float_mode.h"
#include "schedule/batch.h"
#include "schedule/repeats.h"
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

class BackwardPass {
 public:
  // The gradient of `kept` stays in the store, and flows no further.
  BackwardPass(Tape& tape, GradientStore& gradients, NodeId kept = no_node)
      : tape_(tape), gradients_(gradients), kept_(kept), deferred_(tape.signatures.size()) {}

  void run(const Schedule& schedule, Ref loss) {
    const FlushDenormals flush;
    if (const Sink seed = gradients_.sink(loss, 1); seed.data) *seed.data = 1;
    for (std::span<NodeId> nodes : schedule.batches) {
      ++deferred_[tape_[nodes[0]].signature->id].batches_left;
    }
    for (auto nodes = schedule.batches.rbegin(); nodes != schedule.batches.rend(); ++nodes) {
      const Signature& signature = *tape_[nodes->front()].signature;
      Deferred& deferred = deferred_[signature.id];
      flow(signature, *nodes, deferred);
      // A signature's last batch comes before the backward of any node that its members share.
      const size_t rows = deferred.nodes.size() * signature.deferred_rows;
      const bool can_wait = --deferred.batches_left > 0 && rows > 0 && rows < enough_rows;
      if (!can_wait) finish(signature, deferred);
    }
  }

 private:
  void flow(const Signature& signature, std::span<const NodeId> nodes, Deferred& deferred) {
    reached_.clear();
    for (NodeId id : nodes) {
      if (gradients_.of(id) && id != kept_) reached_.push_back(id);
    }
    if (reached_.empty()) return;
    const Timed timed("backward", &signature, reached_.size());
    const std::span<const NodeId> members = kept_ == no_node ? merge_repeats(signature) : reached_;
    Batch batch(tape_, members, links_, &gradients_);
    signature.primitive->backward(batch);
    deferred.nodes.insert(deferred.nodes.end(), members.begin(), members.end());
  }

  std::span<const NodeId> merge_repeats(const Signature& signature) {
    const std::span<const NodeId> distinct = repeats_.sift(tape_, reached_);
    for (const auto [node, original] : repeats_.found) {
      kernels().pour(gradients_.of(node), {gradients_.of(original)}, signature.result->size);
      gradients_.recycle(node, signature);
    }
    return distinct;
  }

  void finish(const Signature& signature, Deferred& deferred) {
    if (signature.defers && !deferred.nodes.empty()) {
      const Timed timed("weight gradient", &signature, deferred.nodes.size());
      Batch batch(tape_, deferred.nodes, links_, &gradients_);
      signature.primitive->backward_deferred(batch);
    }
    for (NodeId id : deferred.nodes) gradients_.recycle(id, signature);
    deferred.nodes.clear();
  }

  Tape& tape_;
  GradientStore& gradients_;
  NodeId kept_;
  std::vector<Deferred> deferred_;  // By signature.
  std::vector<NodeId> reached_;
  Batch::Links links_;
  Repeats repeats_;
};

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
  BackwardPass(tape, gradients).run(schedule, loss);
  const Timed timed("collecting gradients");
  return gradients.collect();
}

std::shared_ptr<Array> tensor_gradient(Tape& tape, const Schedule& schedule, Ref loss, Ref target,
                                       std::shared_ptr<Pool> pool) {
  const Type type(target.type->shape);
  if (target.type->dtype != DType::float32) return Array::zeros(type);
  GradientStore gradients(tape, std::move(pool));
  const OnlyNeeding needing(tape, target.node);
  BackwardPass(tape, gradients, target.node).run(schedule, loss);
  const float* found = gradients.of(target.node);
  return found ? Array::copy_of(type, found + target.offset) : Array::zeros(type);
}

}  // namespace plait

#include "schedule/evaluator.h"

#include <utility>

#include "base/error.h"
#include "base/float_mode.h"
#include "base/workers.h"
#include "schedule/backward.h"
#include "schedule/trace.h"

namespace plait {

Evaluator::Evaluator(Tape& tape, std::shared_ptr<Pool> pool, bool batching)
    : tape_(tape), pool_(std::move(pool)), arena_(pool_), scheduler_(batching) {}

void Evaluator::evaluate() {
  if (!has_pending()) return;
  const CoreClaim claim;
  FlushDenormals flush;
  tape_.bind_weights();
  const bool from_scratch = counts_.nodes == 0 && !any_failed_;
  Schedule schedule = scheduler_.plan(tape_, first_pending_, Scheduler::Nodes::pending);
  for (std::span<NodeId> batch : schedule.batches) run(batch);
  first_pending_ = NodeId(tape_.size());
  work_done_ = tape_.work();
  if (from_scratch && tape_.with_gradients) {
    whole_schedule_ = std::move(schedule);
    scheduled_size_ = tape_.size();
  }
}

void Evaluator::run(std::span<NodeId> batch) {
  if (any_failed_) {
    const auto spoiled = std::ranges::stable_partition(
        batch, [&](NodeId id) { return failed_input(id) == no_node; });
    for (NodeId id : spoiled) tape_[id].state = Node::State::failed;
    batch = batch.first(batch.size() - spoiled.size());
    if (batch.empty()) return;
  }
  try {
    return attempt(batch, false);
  } catch (const Error& error) {
    if (error.fault == Fault::memory) throw;
  }
  if (batch.size() > 1) {
    for (size_t i = 0; i < batch.size(); ++i) run(batch.subspan(i, 1));
  } else {
    tape_[batch[0]].state = Node::State::failed;
    any_failed_ = true;
  }
}

// Either all of the nodes become ready, or none changes.
void Evaluator::attempt(std::span<const NodeId> nodes, bool reporting) {
  const Signature& signature = *tape_[nodes[0]].signature;
  const Timed timed("forward", &signature, nodes.size());
  try {
    const bool doubtful = signature.index_bounds || tape_.weights_ended();
    for (size_t i = 0; i < nodes.size(); ++i) {
      if (i + 16 < nodes.size()) __builtin_prefetch(&tape_[nodes[i + 16]], 1);
      if (doubtful) check_inputs(tape_[nodes[i]]);
      tape_[nodes[i]].value = arena_.allocate(signature.bytes);
    }
    Batch batch(tape_, repeats_.sift(tape_, nodes), links_);
    batch.reporting = reporting;
    signature.primitive->forward(batch);
    for (const auto [node, original] : repeats_.found) {
      std::memcpy(tape_[node].value, tape_[original].value, signature.bytes);
    }
  } catch (...) {
    for (NodeId id : nodes) {
      if (auto* value = std::exchange(tape_[id].value, nullptr))
        arena_.recycle(value, signature.bytes);
    }
    throw;
  }
  for (NodeId id : nodes) {
    Node& node = tape_[id];
    node.state = Node::State::ready;
    if (tape_.with_gradients) continue;
    tape_.for_each_operand(node, [&](NodeId input) { drop_reader(input); });
    if (node.readers == 0) recycle_unread(node);
  }
  counts_.nodes += nodes.size();
  ++counts_.kernel_calls;
}

void Evaluator::check_inputs(const Node& node) const {
  if (node.signature->index_bounds) {
    const Operand indices = tape_.operand(node, 1);
    check_indices(*node.signature, tape_[indices.node].value + indices.offset * sizeof(int64_t));
  }
  if (!tape_.weights_ended()) return;
  tape_.for_each_operand(node, [&](NodeId input) {
    if (tape_[input].kind == Node::Kind::weights) tape_.require_weights();
  });
}

void Evaluator::recycle_unread(Node& node) {
  if (!node.signature || node.shared || !node.value) return;
  arena_.recycle(std::exchange(node.value, nullptr), node.signature->bytes);
}

NodeId Evaluator::failed_input(NodeId id) const {
  NodeId failed = no_node;
  tape_.for_each_operand(tape_[id], [&](NodeId input) {
    if (tape_[input].state == Node::State::failed) failed = input;
  });
  return failed;
}

void Evaluator::retry(NodeId culprit) {
  for (NodeId input; (input = failed_input(culprit)) != no_node;) culprit = input;
  try {
    FlushDenormals flush;
    tape_.bind_weights();
    attempt({&culprit, 1}, true);
  } catch (const Error& error) {
    throw error.in(tape_[culprit].signature->primitive->name);
  }
  // A custom operation has worked this time, so all that failed gets another chance.
  for (NodeId id = 0; id < tape_.size(); ++id) {
    if (tape_[id].state == Node::State::failed) tape_[id].state = Node::State::pending;
  }
  first_pending_ = 0;
}

const std::byte* Evaluator::value(Ref ref) {
  const Node& node = tape_[ref.node];
  while (node.state != Node::State::ready) {
    evaluate();
    if (node.state == Node::State::failed) retry(ref.node);
  }
  return node.value + ref.offset * item_size(ref.type->dtype);
}

const Schedule& Evaluator::whole_schedule() {
  if (scheduled_size_ != tape_.size()) {
    whole_schedule_ = scheduler_.plan(tape_, 0, Scheduler::Nodes::all);
    scheduled_size_ = tape_.size();
  }
  return whole_schedule_;
}

void Evaluator::forget(NodeId first) {
  if (!tape_.with_gradients) {
    fail(Fault::state, "expected a graph that keeps its values, got one made with grad=False");
  }
  for (NodeId id = first; id < tape_.size(); ++id) {
    Node& node = tape_[id];
    if (!node.signature) continue;
    if (node.value) arena_.recycle(std::exchange(node.value, nullptr), node.signature->bytes);
    node.state = Node::State::pending;
  }
  first_pending_ = std::min(first_pending_, first);
  if (first == 0) work_done_ = 0;
}

void Evaluator::truncate(NodeId length) {
  if (length >= tape_.size()) return;
  forget(length);
  tape_.truncate(length);
  whole_schedule_ = {};
  scheduled_size_ = 0;
}

void Evaluator::prepare_backward(Ref loss) {
  if (!tape_.with_gradients) {
    fail(Fault::state, "expected a graph that allows gradients, got one made with grad=False");
  }
  if (loss.type->size != 1 || loss.type->dtype != DType::float32) {
    fail(Fault::value, "expected a loss of one float32 number, got ", dtype_name(loss.type->dtype),
         " of shape ", loss.type->shape, "; sum or average it first");
  }
  tape_.require_weights();
  value(loss);
  tape_.bind_weights();
}

std::vector<Gradient> Evaluator::backward(Ref loss) {
  prepare_backward(loss);
  const CoreClaim claim;
  return parameter_gradients(tape_, whole_schedule(), loss, pool_);
}

std::shared_ptr<Array> Evaluator::gradient_at(Ref loss, Ref target) {
  prepare_backward(loss);
  const CoreClaim claim;
  return tensor_gradient(tape_, whole_schedule(), loss, target, pool_);
}

}  // namespace plait

#include "schedule/evaluator.h"

#include <utility>

#include "base/error.h"
#include "base/float_mode.h"
#include "base/interrupt.h"
#include "base/workers.h"
#include "graph/batch.h"
#include "graph/trace.h"
#include "passes/passes.h"
#include "schedule/working_set.h"

namespace plait {

Evaluator::Evaluator(Tape& tape, std::shared_ptr<Pool> pool, Settings settings)
    : tape_(tape),
      pool_(std::move(pool)),
      settings_(settings),
      arenas_(tape.device, pool_),
      rewrites_(tape),
      selected_(tape),
      scheduler_(tape, settings.batching) {}

void Evaluator::rewrite() {
  const NodeRange range{first_unrewritten_, NodeId(tape_.size())};
  // Work that needs weights which the graph has let go must fail alone, and so is not fused.
  if (settings_.passes && range.end > range.first + 1 && !tape_.weights_ended()) {
    const Timed timed("passes");
    run_passes(rewrites_, range);
  }
  first_unrewritten_ = range.end;
}

void Evaluator::evaluate() {
  if (!has_pending()) return;
  const CoreClaim claim(pending_work());
  const FlushDenormals flush;
  const Evaluation evaluation;
  tape_.bind_weights();
  rewrite();
  forward_schedule_.reset();
  const bool whole_tape = counts_.kernel_calls == 0 && !any_failed_;
  Schedule schedule = plan_pending(no_node);
  InterruptPoller interrupts;
  for (NodeId end : cuts_for_cache(tape_, selected_, schedule)) {
    const Schedule part = plan_pending(end);
    for (std::span<NodeId> batch : part.batches) interrupts.advance(run(batch));
    first_pending_ = end;
    schedule.batches.clear();
  }
  if (recomputation_) recomputation_->start(schedule, false);
  for (std::span<NodeId> batch : schedule.batches) {
    interrupts.advance(run(batch));
    if (recomputation_) [[unlikely]]
      recomputation_->advance(), recomputation_->free_spent();
  }
  first_pending_ = NodeId(tape_.size());
  work_done_ = tape_.work();
  if (whole_tape && tape_.with_gradients) forward_schedule_ = std::move(schedule);
}

Schedule Evaluator::plan_pending(NodeId end) {
  const auto is_pending = [](const Node& node) { return node.state == Node::State::pending; };
  selected_.select_from(first_pending_, is_pending, end);
  return scheduler_.plan(selected_);
}

// Gives the work that it did. If the batch fails, its members run one by one to find which do.
size_t Evaluator::run(std::span<NodeId> batch) {
  if (any_failed_) {
    const auto spoiled = std::ranges::stable_partition(
        batch, [&](NodeId id) { return failed_input(id) == no_node; });
    for (NodeId id : spoiled) mark_failed(tape_[id]);
    batch = batch.first(batch.size() - spoiled.size());
    if (batch.empty()) return 0;
  }
  try {
    return attempt(batch, false);
  } catch (const Error& error) {
    // A graph without gradients may serve many requests. So after running out of memory it retries
    // each node alone, and only the one that is too large fails.
    if (error.fault == Fault::memory && tape_.with_gradients) throw;
    ran_out_of_memory_ |= error.fault == Fault::memory && batch.size() == 1;
  }
  size_t work = 0;
  if (batch.size() > 1) {
    for (size_t i = 0; i < batch.size(); ++i) work += run(batch.subspan(i, 1));
  } else {
    mark_failed(tape_[batch[0]]);
  }
  return work;
}

void Evaluator::mark_failed(Node& node) {
  node.state = Node::State::failed;
  any_failed_ = true;
  if (!tape_.with_gradients) recycle_if_unused(node);
}

// Either all of the nodes become ready, or none changes.
size_t Evaluator::attempt(std::span<const NodeId> ids, bool reporting) {
  // Nodes that are ready already are being restored, after their operands.
  if (recomputation_ && tape_[ids[0]].state != Node::State::ready) recomputation_->restore(ids);
  members_.clear();
  std::ranges::transform(ids, members_.extend(ids.size()),
                         [nodes = tape_.nodes().index()](NodeId id) { return &nodes[id]; });
  const Timed timed("forward", members_);
  const Signature& first = *members_[0]->signature;
  Arena& arena = arenas_.on(first.device);
  size_t work = 0;
  try {
    if (tape_.weights_ended()) refuse_weights(members_);
    for_each_run(members_, [&](std::span<Node* const> run) {
      const Signature& signature = *run[0]->signature;
      arena.allocate_each(signature.bytes, run, [](Node* node) -> auto& { return node->value; });
      work += run.size() * (signature.work + 256);
    });
    Batch batch(tape_, members_, arena);
    batch.reporting = reporting;
    first.primitive->forward(batch);
    if (first.indices && !first.device->is_host()) check_indices_on(*first.device);
  } catch (...) {
    for (Node* node : members_) {
      if (auto* value = std::exchange(node->value, nullptr))
        arena.recycle(value, node->signature->bytes);
    }
    throw;
  }
  for (Node* node : members_) node->state = Node::State::ready;
  if (!tape_.with_gradients) recycle_spent(members_);
  if (recomputation_) [[unlikely]]
    recomputation_->note_computed(ids);
  counts_.nodes += ids.size();
  ++counts_.kernel_calls;
  return work;
}

// A device reports a bad index only when it is waited for, which is too late to blame one node. So
// indices that the host has are checked here, and a batch that has any others is waited for.
void Evaluator::check_indices_on(Device& device) const {
  bool all_on_host = true;
  const auto indices_of = [&](const Node* node) {
    return tape_.origin({node->operands[1], node->signature->operands[1]});
  };
  for (const Node* node : members_) {
    const Ref indices = indices_of(node);
    all_on_host &=
        tape_[indices.node].kind == Node::Kind::literal || indices.type->device->is_host();
  }
  if (!all_on_host) return device.wait();
  try {
    for (const Node* node : members_) {
      const Signature& signature = *node->signature;
      check_indices(
          {reinterpret_cast<const int64_t*>(tape_.read(indices_of(node))), signature.size(1)},
          signature.indices->length, signature.indices->wraps);
    }
  } catch (const Error&) {
    device.wait();  // It throws the same error, which would otherwise come at some later wait.
    throw;
  }
}

void Evaluator::refuse_weights(std::span<Node* const> nodes) const {
  for (const Node* node : nodes) {
    for (Operand input : node->inputs()) {
      if (tape_[input.node].kind == Node::Kind::weights) tape_.require_weights();
    }
  }
}

void Evaluator::recycle_spent(std::span<Node* const> computed) {
  for (Node* node : computed) {
    for (Operand input : node->inputs()) {
      if (--tape_[input.node].uses == 0) recycle_if_unused(tape_[input.node]);
    }
    recycle_if_unused(*node);
  }
}

void Evaluator::recycle_if_unused(Node& node) {
  if (node.uses > 0 || node.handles > 0 || node.is_shared()) return;
  node.state == Node::State::failed ? abandon(node) : recycle(node);
}

// A failed node keeps its operands in order to run again, but only while something can ask for it.
void Evaluator::abandon(Node& failed) {
  for (std::vector<Node*> unused{&failed}; !unused.empty();) {
    Node& node = *unused.back();
    unused.pop_back();
    node.state = Node::State::removed;
    for (Operand operand : node.inputs()) {
      Node& input = tape_[operand.node];
      if (--input.uses > 0 || input.handles > 0 || input.is_shared()) continue;
      input.state == Node::State::failed ? unused.push_back(&input) : recycle(input);
    }
  }
}

void Evaluator::recycle(Node& node) {
  if (!node.value || !node.is_computed()) return;
  arenas_.on(&tape_.device_of(node))
      .recycle(std::exchange(node.value, nullptr),
               node.signature ? node.signature->bytes : node.buffer.bytes);
}

void Evaluator::compact(Compaction& compaction) {
  compaction.apply([this](Node& node) { recycle(node); });
  rewrites_.drop_log();
  first_pending_ = first_unrewritten_ = NodeId(tape_.size());
  any_failed_ = compaction.keeps_failed_nodes();
}

NodeId Evaluator::failed_input(NodeId id) const {
  for (Operand input : tape_[id].inputs()) {
    if (tape_[input.node].state == Node::State::failed) return input.node;
  }
  return no_node;
}

void Evaluator::retry(NodeId failed) {
  for (NodeId input; (input = failed_input(failed)) != no_node;) failed = input;
  try {
    const FlushDenormals flush;
    const Evaluation evaluation;
    tape_.bind_weights();
    attempt({&failed, 1}, true);
  } catch (const Error& error) {
    throw error.in(tape_[failed].signature->primitive->name);
  }
  // A custom operation has worked this time, so all that failed gets another chance.
  for (NodeId id = 0; id < tape_.size(); ++id) {
    if (tape_[id].state == Node::State::failed) tape_[id].state = Node::State::pending;
  }
  first_pending_ = 0;
}

void Evaluator::compute(NodeId id) {
  const Node& node = tape_[id];
  while (node.state != Node::State::ready) {
    evaluate();
    if (node.state == Node::State::failed) retry(id);
  }
  if (recomputation_ && Recomputation::is_freed(node)) {
    const FlushDenormals flush;
    const Evaluation evaluation;
    tape_.bind_weights();
    recomputation_->restore({&id, 1});
  }
}

void Evaluator::recompute(NodeId first, std::span<const NodeId> results) {
  if (!recomputation_) {
    recomputation_ = std::make_unique<Recomputation>(
        tape_, arenas_, settings_.batching,
        [this](std::span<const NodeId> batch) { attempt(batch, true); });
  }
  recomputation_->mark(first, results);
}

Block Evaluator::take_value(const Ref& ref) {
  Node& node = tape_[ref.node];
  const size_t bytes = ref.type->bytes();
  if (!node.signature || ref.offset > 0 || node.signature->bytes > bytes + bytes / 8) return {};
  Block block = arenas_.on(node.signature->device).release(node.value);
  if (block.data()) node.value = nullptr;
  return block;
}

void Evaluator::require_gradients() const {
  if (!tape_.with_gradients) {
    fail(Fault::state, "expected a graph that allows gradients, got one made with grad=False");
  }
  tape_.require_weights();
}

GradientResult Evaluator::backward(const GradientRequest& request) {
  require_gradients();
  evaluate();
  SmallVector<NodeId> roots;
  for (const GradientRequest::Seed& seed : request.seeds) {
    compute(seed.output.node);
    roots.push_back(seed.output.node);
  }
  if (tape_.has_lost_weights()) refuse_lost_weights(roots);
  tape_.bind_weights();
  const CoreClaim claim(tape_.work());
  // Gradients have arenas of their own, which give their memory back at once. A small graph spares
  // itself the time that those take to set up.
  constexpr size_t most_work_to_share = 1 << 23;
  std::optional<Arenas> own;
  const bool shares = tape_.work() <= most_work_to_share && !pool_->settings().limit;
  Arenas& arenas = shares ? arenas_ : own.emplace(tape_.device, pool_);
  if (!request.targets.empty() || !request.parameters) {
    selected_.select_ancestors(roots, [](const Node&) { return true; });
    const GradientPaths paths(tape_, selected_, request);
    return run_backward(tape_, scheduler_.plan(selected_), request, arenas, recomputation_.get());
  }
  // Only once, or many small losses in one graph would each pay for skipping all the others.
  std::optional<Schedule> schedule = std::exchange(forward_schedule_, std::nullopt);
  if (!schedule) {
    selected_.select_ancestors(roots, [](const Node& node) { return node.needs_gradient; });
    schedule = scheduler_.plan(selected_);
  }
  return run_backward(tape_, *schedule, request, arenas, recomputation_.get());
}

void Evaluator::refuse_lost_weights(std::span<const NodeId> roots) {
  selected_.select_ancestors(roots, [](const Node& node) { return node.needs_gradient; });
  for (size_t at = 0; at < selected_.size(); ++at) {
    if (!tape_.has_lost_weights_of(selected_[at])) continue;
    fail(Fault::state,
         "expected the weights that gave the loss, but they have changed so often in this graph "
         "that it has kept no more of their versions; call renew_cg() for each step");
  }
}

bool Evaluator::any_depends_on(std::span<const NodeId> nodes, std::span<const NodeId> targets) {
  selected_.select_ancestors(
      nodes, [](const Node& node) { return !node.signature || node.signature->differentiable; });
  return std::ranges::any_of(targets, [&](NodeId id) { return selected_.contains(id); });
}

bool Evaluator::uses_constant_from(NodeId first, std::span<const NodeId> roots) {
  selected_.select_ancestors(roots, [](const Node& node) {
    return node.signature && node.signature->result->dtype == DType::float32;
  });
  for (size_t at = 0; at < selected_.size(); ++at) {
    const Node& node = tape_[selected_[at]];
    for (size_t slot = 0; slot < node.inputs().size(); ++slot) {
      const NodeId input = node.operands[slot].node;
      if (input >= first && tape_[input].kind == Node::Kind::constant &&
          node.signature->operands[slot]->dtype == DType::float32) {
        return true;
      }
    }
  }
  return false;
}

void Evaluator::with_recorded_schedule(const std::function<void(const Schedule&)>& use) {
  const Rewrites::AsRecorded as_recorded(rewrites_);
  selected_.select_from(0, [](const Node&) { return true; });
  use(scheduler_.plan(selected_));
}

void Evaluator::require_kept_values() const {
  if (tape_.with_gradients) return;
  fail(Fault::state, "expected a graph that keeps its values, got one made with grad=False");
}

void Evaluator::discard_value(Node& node) {
  recycle(node);
  node.state = Node::State::pending;
}

void Evaluator::undo_rewrites(NodeId first) {
  bool any_changed = false;
  first = rewrites_.undo(first, [&](Node& node) { discard_value(node), any_changed = true; });
  // A freed value can be restored only from operands that are ready.
  for (NodeId id = first; recomputation_ && any_changed && id < tape_.size(); ++id) {
    if (Recomputation::is_freed(tape_[id])) discard_value(tape_[id]);
  }
  first_pending_ = std::min(first_pending_, first);
  forward_schedule_.reset();
}

void Evaluator::undo_passes() {
  if (!tape_.with_gradients || !std::exchange(settings_.passes, false)) return;
  has_undone_passes_ = true;
  undo_rewrites(0);
}

void Evaluator::forget() {
  require_kept_values();
  undo_rewrites(0);
  for (NodeId id = 0; id < tape_.size(); ++id) {
    Node& node = tape_[id];
    node.uses = 0;
    if (!node.signature) continue;
    discard_value(node);
    for (Operand input : node.inputs()) ++tape_[input.node].uses;
  }
  first_unrewritten_ = 0;
  work_done_ = 0;
}

bool Evaluator::worth_reusing() const {
  constexpr size_t most_nodes = 4096, most_signature_bytes = 1 << 20;
  return !has_undone_passes_ && !tape_.weights_ended() && tape_.capacity() <= most_nodes &&
         tape_.signatures.bytes() <= most_signature_bytes;
}

void Evaluator::restart() {
  tape_.restart();
  recomputation_.reset();
  arenas_.clear();
  rewrites_.drop_log();
  forward_schedule_.reset();
  first_pending_ = first_unrewritten_ = 0;
  counts_ = {};
  rewrites_.removed_count = work_done_ = 0;
  any_failed_ = false;
}

void Evaluator::truncate(NodeId length) {
  if (length >= tape_.size()) return;
  require_kept_values();
  undo_rewrites(length);
  for (NodeId id = length; id < tape_.size(); ++id) {
    if (tape_[id].signature) discard_value(tape_[id]);
  }
  tape_.truncate(length);
  if (recomputation_) recomputation_->truncate(length);
  first_unrewritten_ = std::min(first_unrewritten_, length);
}

}  // namespace plait

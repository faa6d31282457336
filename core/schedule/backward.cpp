#include "schedule/backward.h"

#include <ranges>
#include <unordered_set>

#include "base/float_mode.h"
#include "base/interrupt.h"
#include "graph/batch.h"
#include "graph/trace.h"

namespace plait {
namespace {

std::unordered_set<const Node*> target_nodes(const Tape& tape, const GradientRequest& request) {
  std::unordered_set<const Node*> nodes;
  for (const Ref& target : request.targets) {
    if (target.type->dtype == DType::float32) nodes.insert(&tape[target.node]);
  }
  return nodes;
}

class BackwardPass {
 public:
  BackwardPass(Tape& tape, const Schedule& schedule, GradientStore& gradients,
               const GradientRequest& request)
      : tape_(tape),
        schedule_(schedule),
        gradients_(gradients),
        targets_(target_nodes(tape, request)) {}
  // The targets still have gradients, and so may others after an error.
  ~BackwardPass() {
    gradients_.take_back();
    for (const Schedule::Entry& batch : schedule_.batches) {
      if (gradients_.computed_count() == 0) return;
      for (NodeId id : batch) {
        if (Node* node = &tape_[id]; node->gradient) gradients_.recycle({&node, 1});
      }
    }
  }

  void seed(const GradientRequest::Seed& seed) {
    static constexpr float one = 1;
    const size_t size = seed.output.type->size;
    Device& device = *seed.output.type->device;
    const std::shared_ptr<Array> given = on_device(seed.cotangent, device);
    const void* cotangent = given ? given->data<std::byte>() : device.stage(&one, sizeof one);
    Copy& copy = new_command<Copy>();
    copy.add_run(static_cast<const float*>(cotangent),
                 gradients_.destination(tape_[seed.output.node], seed.output.offset, size), size);
    device.submit(copy);
  }

  void run(Recomputation* recomputation) {
    SmallVector<Deferred> by_queue(schedule_.queue_count);
    for (const Schedule::Entry& batch : schedule_.batches) ++by_queue[batch.queue].batches_left;
    for (const Schedule::Entry& batch : schedule_.batches | std::views::reverse) {
      if (recomputation) [[unlikely]]
        restore(batch, by_queue, *recomputation);
      Deferred& deferred = by_queue[batch.queue];
      --deferred.batches_left;
      propagate(batch, deferred);
      if (!in_background_.empty()) recycle_ended();
    }
    gradients_.take_back();
    recycle_ended();
  }

  // One node at a time and with nothing deferred, so that a bad gradient has one cause.
  void run_checked(const FiniteCheck& check) {
    for (const Schedule::Entry& batch : schedule_.batches | std::views::reverse) {
      for (const NodeId id : batch) {
        if (!tape_[id].gradient) continue;
        Deferred deferred;
        propagate({&id, 1}, deferred);
        gradients_.take_back();
        recycle_ended();
        check.check_gradients(id);
      }
    }
  }

  // After the pass, gives each target's node what has flowed between its own results.
  void complete(const GradientRequest& request, Recomputation* recomputation) {
    std::unordered_set<NodeId> done;
    for (const Ref& target : request.targets) {
      Node* node = &tape_[target.node];
      const Signature* signature = node->signature;
      if (!node->gradient || !signature || signature->parts == 1 || signature->is_product) continue;
      if (!done.insert(target.node).second) continue;
      if (recomputation) recomputation->restore({&target.node, 1});
      clear_unreached_parts({&node, 1}, *signature);
      run_step("backward", {&node, 1}, &Primitive::complete_gradients);
      node->reached_parts = UINT32_MAX;
    }
  }

 private:
  // The nodes of one batch class whose matrices are still owed a gradient.
  struct Deferred {
    List<Node*> nodes;
    size_t rows = 0;
    size_t batches_left = 0;
  };

  // Nodes whose gradients some background work still reads.
  struct InBackground {
    Ticket ticket;
    List<Node*> nodes;
  };

  // Gives the batch the values that it reads, in the room of those that the pass has done with.
  [[gnu::noinline]] void restore(std::span<const NodeId> batch, std::span<Deferred> by_queue,
                                 Recomputation& recomputation) {
    std::vector<NodeId> reached;
    size_t bytes = 0;
    for (NodeId id : batch) {
      if (!tape_[id].gradient || is_end_of_path(tape_[id])) continue;
      reached.push_back(id);
      bytes += tape_[id].signature->bytes;
    }
    // Freeing interrupts the workers, so it waits for a new block, or for a large batch.
    constexpr size_t large = 1 << 20;
    if (bytes >= large ||
        (recomputation.new_bytes() >= large && recomputation.lacks_values(reached))) {
      // The matrices' gradients that are still owed read old values too.
      for (Deferred& deferred : by_queue) {
        if (deferred.nodes.empty()) continue;
        run_step("weight gradient", deferred.nodes, &Primitive::backward_deferred);
        release(deferred);
      }
      gradients_.take_back();
      recycle_ended();
      recomputation.free_spent();
    }
    recomputation.restore(reached);
    recomputation.advance();
  }

  void propagate(std::span<const NodeId> batch, Deferred& deferred) {
    find_reached(batch);
    const Signature& signature = *tape_[batch[0]].signature;
    size_t rows = 0, work = 0;
    for_each_run(reached_, [&](std::span<Node* const> run) {
      const Signature& own = *run[0]->signature;
      rows += run.size() * own.deferred_rows;
      work += run.size() * (own.work + 256);
      if (own.parts > 1 && !own.is_product) clear_unreached_parts(run, own);
    });
    const bool is_due = signature.is_product && defer(deferred, rows, signature);
    // The matrix's gradient starts first, so that another core can compute it meanwhile.
    if (is_due) run_step("weight gradient", deferred.nodes, &Primitive::backward_deferred);
    if (!reached_.empty()) run_step("backward", reached_, &Primitive::backward);
    if (is_due) release(deferred);
    if (!signature.is_product) recycle(reached_);
    interrupts_.advance(signature.is_product ? 2 * work : work);
  }

  void find_reached(std::span<const NodeId> batch) {
    const Paged<Node>::Index nodes = tape_.nodes().index();
    reached_.clear();
    Node** next = reached_.extend(batch.size());
    for (NodeId id : batch) {
      *next = &nodes[id];
      next += nodes[id].gradient != nullptr;
    }
    if (!targets_.empty()) {
      next =
          std::remove_if(reached_.data(), next, [&](Node* node) { return is_end_of_path(*node); });
    }
    reached_.truncate_at(next);
  }

  // Only products know that some of their results may have no gradient.
  static void clear_unreached_parts(std::span<Node* const> run, const Signature& signature) {
    const size_t size = signature.result->size, all = (size_t{1} << signature.parts) - 1;
    for (const Node* node : run) {
      for (size_t part = 0; node->reached_parts != all && part < signature.parts; ++part) {
        if (node->is_reached(part)) continue;
        signature.device->zero(node->gradient + part * size, size * sizeof(float));
      }
    }
  }

  [[gnu::always_inline]] void run_step(const char* phase, std::span<Node* const> nodes,
                                       void (Primitive::*step)(Batch&) const) {
    const Timed timed(phase, nodes);
    const Signature& signature = *nodes[0]->signature;
    Batch members(tape_, nodes, gradients_.arenas.on(signature.device), &gradients_);
    (signature.primitive.get()->*step)(members);
  }

  // Adds the nodes that were reached, and says whether their matrices' gradients are due now. A
  // matrix that is itself computed needs its gradient whole before its own batch comes, and the
  // last batch that uses the matrix comes before that one.
  bool defer(Deferred& deferred, size_t rows, const Signature& signature) const {
    std::ranges::copy(reached_, deferred.nodes.extend(reached_.size()));
    deferred.rows += rows;
    if (deferred.nodes.empty()) return false;
    return deferred.batches_left == 0 || deferred.rows == 0 ||
           deferred.rows >= signature.device->policy().rows_per_weight_gradient ||
           shares_computed_operands(signature);
  }

  void release(Deferred& deferred) {
    constexpr size_t most_lent = 64;  // They are searched one by one.
    if (has_ended(gradients_.ticket) || gradients_.lent_count() > most_lent) {
      gradients_.take_back();
      recycle(deferred.nodes);
    } else {
      in_background_.push_back({gradients_.ticket, std::move(deferred.nodes)});
    }
    deferred.nodes.clear();
    deferred.rows = 0;
  }

  void recycle_ended() {
    // If the workers fall behind, this thread helps them, so that gradients do not pile up.
    constexpr size_t most_waiting = 4;
    if (in_background_.size() > most_waiting) finish_tasks(in_background_[0].ticket);
    while (!in_background_.empty() && has_ended(in_background_[0].ticket)) {
      recycle(in_background_[0].nodes);
      in_background_.erase(in_background_.begin());
    }
  }

  // Where a class has several matrices, or defers its biases, one of those that is itself computed
  // may need its gradient before the class's last batch.
  bool shares_computed_operands(const Signature& first) const {
    if (!first.device->policy().save_launches) return false;
    return std::ranges::any_of(
        reached_, [](const Node* node) { return node->signature->shares_computed_operand; });
  }

  // Only a target can have a gradient though none of its operands needs one.
  bool is_end_of_path(const Node& node) const {
    return !targets_.empty() && (!node.signature->differentiable ||
                                 std::ranges::none_of(node.inputs(), [&](Operand input) {
                                   return tape_[input.node].needs_gradient;
                                 }));
  }

  void recycle(std::span<Node* const> nodes) {
    if (targets_.empty()) {
      return for_each_run(nodes, [&](std::span<Node* const> run) { gradients_.recycle(run); });
    }
    for (Node* node : nodes) {
      if (!targets_.contains(node)) gradients_.recycle({&node, 1});
    }
  }

  Tape& tape_;
  const Schedule& schedule_;
  GradientStore& gradients_;
  const std::unordered_set<const Node*> targets_;
  List<Node*> reached_;
  std::vector<InBackground> in_background_;
  InterruptPoller interrupts_;
};

std::shared_ptr<Array> gradient_at(const Tape& tape, Ref target) {
  const Type type(target.type->shape);
  const float* gradient = tape[target.node].gradient_at(target.offset);
  Device& device = *target.type->device;
  if (!gradient) return Array::zeros(type, device);
  auto array = std::make_shared<Array>(type, device);
  device.copy(array->data(), gradient, type.bytes());
  return array;
}

}  // namespace

GradientPaths::GradientPaths(Tape& tape, const NodeList& nodes, const GradientRequest& request)
    : tape_(tape), nodes_(nodes), before_(nodes.size()) {
  const std::unordered_set<const Node*> targets = target_nodes(tape, request);
  for (size_t at = 0; at < nodes.size(); ++at) {
    Node& node = tape[nodes[at]];
    before_[at] = node.needs_gradient;
    if (node.signature) {
      node.needs_gradient =
          node.signature->differentiable && std::ranges::any_of(node.inputs(), [&](Operand input) {
            return tape[input.node].needs_gradient;
          });
    } else {
      node.needs_gradient &= request.parameters;
    }
    node.needs_gradient |= targets.contains(&node);
  }
}

GradientPaths::~GradientPaths() {
  for (size_t at = 0; at < nodes_.size(); ++at) tape_[nodes_[at]].needs_gradient = before_[at];
}

GradientResult run_backward(Tape& tape, const Schedule& schedule, const GradientRequest& request,
                            Arenas& arenas, Recomputation* recomputation) {
  const FlushDenormals flush;
  const Evaluation evaluation;
  GradientStore gradients(tape, arenas);
  gradients.keeps_factors = !request.check && request.targets.empty();
  BackwardPass pass(tape, schedule, gradients, request);
  for (const GradientRequest::Seed& seed : request.seeds) pass.seed(seed);
  if (recomputation) recomputation->start(schedule, true);
  request.check ? pass.run_checked(*request.check) : pass.run(recomputation);
  const Timed timed("collecting gradients");
  GradientResult result{gradients.collect()};
  result.targets.resize(request.targets.size());
  const auto read_targets = [&](bool views) {
    for (size_t at = 0; at < request.targets.size(); ++at) {
      if (views != (!request.are_views.empty() && request.are_views[at])) continue;
      result.targets[at] = gradient_at(tape, request.targets[at]);
    }
  };
  read_targets(true);
  pass.complete(request, recomputation);
  read_targets(false);
  if (recomputation) recomputation->free_spent();
  result.constants = gradients.reached_constants();
  for (const Ref& target : request.targets) result.reached.push_back(tape[target.node].gradient);
  return result;
}

}  // namespace plait

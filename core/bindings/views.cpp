#include "bindings/views.h"

#include "base/error.h"

namespace plait {
namespace {

// For a scope, some operands read a twin of their node, which takes no gradient.
class Detour {
 public:
  Detour(Tape& tape, Evaluator& evaluator, NodeId node, std::span<Operand* const> operands)
      : evaluator_(evaluator), operands_(operands), node_(node), twin_(tape.add_twin(node)) {
    for (Operand* operand : operands_) operand->node = twin_;
  }
  ~Detour() {
    for (Operand* operand : operands_) operand->node = node_;
    evaluator_.truncate(twin_);
  }
  Detour(const Detour&) = delete;

 private:
  Evaluator& evaluator_;
  std::span<Operand* const> operands_;
  NodeId node_, twin_;
};

// Calls visit(operand) for those that read the view. It may leave out nodes that are not `within`.
void for_each_reader(const Tape& tape, const Views::Use& use, NodeRange within, auto visit) {
  if (use.slot != Views::any_slot && use.nodes.end > use.nodes.first) {
    // The call may have copied the view to another device first.
    const Node* user = &tape[use.nodes.end - 1];
    if (use.slot >= user->inputs().size()) return;
    const Operand* operand = &user->operands[use.slot];
    while (operand->node >= use.nodes.first && tape[operand->node].signature) {
      operand = tape[operand->node].operands;
    }
    return visit(operand);
  }
  for (NodeId id = within.first; id < within.end; ++id) {
    if (!tape[id].signature) continue;
    for (const Operand& operand : tape[id].inputs()) {
      const bool is_inside = operand.offset - use.operand.offset < use.operand.type->size;
      if (operand.node == use.operand.node && is_inside) visit(&operand);
    }
  }
}

}  // namespace

void Views::refuse_if_reused(const Signature* signature) {
  if (!signature || !signature->is_reused) return;
  fail(Fault::state,
       "expected each tensor in wrt to have a gradient of its own, got one that is made of "
       "parameters alone and was computed more than once; use `x * 1` in its place");
}

std::vector<Views::Id> Views::of_operands(const Tape& tape, NodeId node) const {
  const std::span<const Operand> operands = tape[node].inputs();
  std::vector<Id> views(operands.size());
  auto use =
      std::ranges::partition_point(uses_, [&](const Use& at) { return at.nodes.end <= node; });
  for (; use != uses_.end() && use->nodes.first <= node; ++use) {
    for_each_reader(tape, *use, {node, node + 1}, [&](const Operand* operand) {
      const std::less<> before;
      if (before(operand, operands.data()) || before(&operands.back(), operand)) return;
      views[operand - operands.data()] = use->view;
    });
  }
  return views;
}

void Views::truncate(NodeId length) {
  while (!uses_.empty() && uses_.back().nodes.end > length) uses_.pop_back();
  if (length == 0) sources_.clear();
}

bool Views::is_made_from(Id view, Id source) const {
  while (view > source) view = sources_[view - 1];
  return view == source;
}

// Fills in the operands, as they were recorded, that read each of the listed nodes.
void Views::find_readers(const Tape& tape, Readers& readers) const {
  std::unordered_map<const Operand*, Id> view_of;
  for (const Use& use : uses_) {
    if (!readers.contains(use.operand.node)) continue;
    for_each_reader(tape, use, use.nodes,
                    [&](const Operand* operand) { view_of[operand] = use.view; });
  }
  for (NodeId id = 0; id < tape.size(); ++id) {
    const Signature* signature = tape[id].signature;
    for (size_t slot = 0; signature && slot < signature->operands.size(); ++slot) {
      Operand& operand = tape[id].operands[slot];
      const auto found = readers.find(operand.node);
      if (found == readers.end()) continue;
      const Tensor read{{operand, signature->operands[slot]}, view_of[&operand]};
      found->second.push_back({&operand, read, signature});
    }
  }
}

GradientResult Views::backward(Tape& tape, Evaluator& evaluator, const GradientRequest& request,
                               std::span<const Id> seeds, std::span<const Id> targets) const {
  Readers readers;
  for (size_t at = 0; at < targets.size(); ++at) {
    refuse_if_reused(tape[request.targets[at].node].signature);
    if (targets[at]) readers[request.targets[at].node];
  }
  if (readers.empty()) return evaluator.backward(request);
  {
    const Rewrites::AsRecorded as_recorded = evaluator.as_recorded();
    find_readers(tape, readers);
  }
  GradientResult result = evaluator.backward(request);
  for (size_t at = 0; at < targets.size(); ++at) {
    if (!targets[at]) continue;
    const Ref target = request.targets[at];
    const auto is_other = [&](const Tensor& tensor) {
      return overlap(tensor.ref, target) && !is_made_from(tensor.view, targets[at]);
    };
    std::vector<Operand*> others;
    for (const Reader& reader : readers[target.node]) {
      is_other(reader.tensor) ? others.push_back(reader.operand)
                              : refuse_if_reused(reader.signature);
    }
    GradientRequest own{.targets = {target}, .parameters = false, .are_views = {true}};
    for (size_t seed = 0; seed < seeds.size(); ++seed) {
      if (!is_other({request.seeds[seed].output, seeds[seed]}))
        own.seeds.push_back(request.seeds[seed]);
    }
    if (others.empty() && own.seeds.size() == seeds.size()) continue;
    // Its elements are used in other ways too, so it takes a pass of its own.
    evaluator.undo_passes();
    evaluator.evaluate();
    const Detour detour(tape, evaluator, target.node, others);
    result.targets[at] = evaluator.backward(own).targets[0];
  }
  return result;
}

}  // namespace plait

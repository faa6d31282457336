// A reshape or a slice is no node, so its gradient is gathered in its source's. This notes which
// operations used which view, so that `wrt` can tell a view's own gradient from the rest.
#pragma once

#include <unordered_map>

#include "schedule/evaluator.h"

namespace plait {

class Views {
 public:
  using Id = uint32_t;  // Zero stands for a tensor that is no view.
  static constexpr uint32_t any_slot = UINT32_MAX;

  // One operand of a call that has recorded some nodes.
  struct Use {
    Id view;
    uint32_t slot;  // In the last of the nodes.
    Ref operand;
    NodeRange nodes;
  };
  struct Tensor {
    Ref ref;
    Id view;
  };

  Id add(Id source) {
    sources_.push_back(source);
    return Id(sources_.size());
  }
  void note(const Use& use) { uses_.push_back(use); }
  // Forgets the uses by nodes from `length` on.
  void truncate(NodeId length);

  // The gradients of the parameters, and of each target as it alone is used. The request's seeds
  // and targets are given again, with their views.
  GradientResult backward(Tape& tape, Evaluator& evaluator, const GradientRequest& request,
                          std::span<const Id> seeds, std::span<const Id> targets) const;

  // The view that each of a node's operands was, by slot. The node must be as it was recorded.
  std::vector<Id> of_operands(const Tape& tape, NodeId node) const;
  bool is_made_from(Id view, Id source) const;
  // Work on parameters alone is recorded once, however many tensors stand for it.
  static void refuse_if_reused(const Signature* signature);

  static bool overlap(const Ref& a, const Ref& b) {
    return a.node == b.node && a.offset < b.offset + b.type->size &&
           b.offset < a.offset + a.type->size;
  }

 private:
  struct Reader {
    Operand* operand;
    Tensor tensor;
    const Signature* signature;
  };
  using Readers = std::unordered_map<NodeId, std::vector<Reader>>;

  void find_readers(const Tape& tape, Readers& readers) const;

  std::vector<Id> sources_;  // By view, less one.
  std::vector<Use> uses_;
};

}  // namespace plait

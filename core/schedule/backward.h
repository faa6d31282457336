#pragma once

#include "graph/gradient_store.h"
#include "schedule/finite_check.h"
#include "schedule/recomputation.h"

namespace plait {

// What a backward pass starts from, and what it is to find.
struct GradientRequest {
  struct Seed {
    Ref output;
    std::shared_ptr<Array> cotangent;  // Null stands for 1.
  };

  std::vector<Seed> seeds;
  std::vector<Ref> targets;  // Tensors whose gradients are wanted.
  bool parameters = true;    // Whether the parameters' are.
  const FiniteCheck* check = nullptr;
  // By target, unless it is empty: whether it is a view, which only other nodes can have used.
  std::vector<bool> are_views = {};
};

struct GradientResult {
  std::vector<Gradient> parameters;
  std::vector<std::shared_ptr<Array>> targets;
  std::vector<bool> reached;      // Whether anything flowed into each target.
  std::vector<NodeId> constants;  // Those that got a gradient.
};

// For a scope, gradients flow through just those of the listed nodes that the request needs.
class GradientPaths {
 public:
  GradientPaths(Tape& tape, const NodeList& nodes, const GradientRequest& request);
  ~GradientPaths();
  GradientPaths(const GradientPaths&) = delete;

 private:
  Tape& tape_;
  const NodeList& nodes_;
  Buffer<bool> before_;
};

// Runs the schedule in reverse. The outputs' values must be ready. It leaves the tape as it was.
GradientResult run_backward(Tape& tape, const Schedule& schedule, const GradientRequest& request,
                            Arenas& arenas, Recomputation* recomputation);

}  // namespace plait

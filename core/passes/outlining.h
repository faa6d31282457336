// Chooses the steps of a trace that become one Call.
//
// A call waits for all of its operands, so it takes only the steps that would have waited for the
// last of them anyway. An LSTM's product on its input stays outside, and runs once for a whole
// sequence.
#pragma once

#include "graph/tape.h"
#include "ops/call.h"

namespace plait {

// The arguments that may come late, each as the leaves of its tensors.
struct LateArguments {
  std::vector<std::vector<NodeId>> leaves;
  // Whether there is just one, and it is the state of a recurrent cell.
  bool is_state = false;
};

struct Outline {
  enum Side : uint8_t { before, inside, after };

  std::shared_ptr<const Call> call;  // Null if none is worth making. All is `before` it then.
  std::vector<Ref> operands;         // Of the call.
  std::vector<Side> sides;           // By node.
  std::vector<uint32_t> offsets;     // By node: where those inside lie in a frame.
  // Whether the call is all that uses the state, and gives the next one, so that it can go several
  // rounds.
  bool loops = false;
};

// `steps` are the computed nodes that the outputs need, in order.
Outline outline(const Tape& traced, std::span<const NodeId> steps, std::span<const Ref> outputs,
                const LateArguments& late);

}  // namespace plait

#include "ops/call.h"

#include "graph/batch.h"
#include "graph/trace.h"

namespace plait {
namespace {

std::string name_for(std::span<const Call::Step> steps) {
  std::string name = "call";
  for (const Call::Step& step : steps) {
    name += (&step == steps.data() ? " " : "; ") + step.primitive->name;
  }
  return name;
}

std::vector<Call::Step> with_pieces_numbered(std::vector<Call::Step> steps) {
  uint32_t count = 0;
  for (Call::Step& step : steps) step.first_piece = std::exchange(count, count + step.parts);
  return steps;
}

uint32_t rounds_of(const Signature& call) { return uint32_t(call.attributes[Call::rounds]); }

// Room for the nodes of one step. It is a thread's own, and keeps its memory.
struct StepNodes {
  void clear() {}
  void make_room(size_t count, size_t arity) {
    if (operands.size() < count * arity) operands.resize(count * arity);
    if (places.size() < arity) places.resize(arity);
    if (nodes.size() >= count) return;
    nodes.resize(count), members.resize(count);
    for (size_t at = 0; at < count; ++at) members[at] = &nodes[at];
  }

  std::vector<Node> nodes;
  std::vector<Node*> members;
  std::vector<Operand> operands;
  std::vector<Call::Place> places;
};

}  // namespace

// Runs the steps of a batch of calls.
class Call::Lowering {
 public:
  Lowering(const Call& call, Batch& batch) : call_(call), batch_(batch), calls_(batch.size()) {
    for (size_t at = 0; at < batch.size(); ++at) {
      const Node& node = batch.node(at);
      calls_[at] = {&node, signatures_in(*node.signature).data(), batch.ids[at],
                    rounds_of(*node.signature)};
      rounds = std::max(rounds, calls_[at].rounds);
    }
    for (const Step& step : call.steps) room_.make_room(batch.size() * rounds, step.arguments.size());
  }

  // Adds a node for each call that goes this far. In backward, only if a gradient has reached it.
  template <bool backward>
  void add(size_t number, uint32_t round) {
    const Step& step = call_.steps[number];
    const std::span places(room_.places.data(), step.arguments.size());
    for (size_t k = 0; k < places.size(); ++k) places[k] = call_.locate(step.arguments[k], round);
    const uint32_t start = round * call_.frame_size + step.offset, size = step.parts * step.part_size;
    const auto first_piece = uint32_t(round * call_.pieces_.size() + step.first_piece);
    const uint32_t all_parts = (1u << step.parts) - 1;
    Node* next = room_.nodes.data() + count_;
    Operand* operand = room_.operands.data() + count_ * places.size();
    for (const auto [node, signatures, id, rounds] : std::span(calls_.data(), batch_.size())) {
      if (round >= rounds) continue;
      next->signature = signatures[number];
      if constexpr (backward) {
        next->reached_parts = node->reached_parts >> first_piece & all_parts;
        if (next->reached_parts == 0) continue;
        next->gradient = node->gradient + start;
        if (next->reached_parts != all_parts) complete_gradient(*next);
      }
      next->value = node->value + start * sizeof(float), next->size = size;
      next++->operands = operand;
      const Operand* given = node->operands;
      for (const auto [slot, offset] : places) {
        *operand++ = slot == Place::own ? Operand{id, offset} : given[slot];
      }
    }
    count_ = next - room_.nodes.data();
  }

  // Lowers the nodes that have been added, as one batch.
  void run(const char* phase, void (Primitive::*lower)(Batch&) const) {
    const std::span members(room_.members.data(), std::exchange(count_, 0));
    if (members.empty()) return;
    const Timed timed(phase, members);
    Batch inner = batch_.with_members(members);
    (members[0]->signature->primitive.get()->*lower)(inner);
  }

  const Signature& signature_of(size_t step) const { return *calls_[0].signatures[step]; }

  uint32_t rounds = 0;  // Of the longest call.

 private:
  struct Member {
    const Node* node;
    const Signature* const* signatures;
    NodeId id;
    uint32_t rounds;
  };

  // Only a step that has pieces of its own passes over the parts that have no gradient.
  [[gnu::noinline]] static void complete_gradient(const Node& node) {
    const Signature& signature = *node.signature;
    const size_t size = signature.result->size;
    for (size_t part = 0; part < signature.parts && signature.pieces.empty(); ++part) {
      if (node.reached_parts >> part & 1) continue;
      signature.device->zero(node.gradient + part * size, size * sizeof(float));
    }
  }

  const Call& call_;
  Batch& batch_;
  LocalBuffer<Member> calls_;
  StepNodes& room_ = new_command<StepNodes>();
  size_t count_ = 0;
};

Call::Call(std::vector<Step> given, uint32_t frame_size, uint32_t fresh_count)
    : Primitive(name_for(given), {"rounds"}),
      steps(with_pieces_numbered(std::move(given))),
      frame_size(frame_size),
      fresh_count(fresh_count) {
  for (const Step& step : steps) {
    for (uint32_t part = 0; part < step.parts; ++part) {
      pieces_.push_back({step.offset + part * step.part_size, step.part_size});
    }
  }
}

// A large node would keep much alive for the sake of its last state.
size_t Call::most_rounds() const {
  constexpr size_t most_floats = 32 << 10;
  return std::min(Signature::most_pieces / pieces_.size(), most_floats / frame_size);
}

// Only a fixed operand counts as shared, since a later round reads another in the same place.
std::vector<const Signature*> Call::infer_steps(const Signature& signature) const {
  using Key = Signatures::Key;
  std::vector<const Signature*> inferred;
  for (const Step& step : steps) {
    SmallVector<uint64_t> words;
    for (const auto& [kind, slot, offset, type] : step.arguments) {
      const Type* own = kind == Argument::inner ? signature.table->intern(type.on(*signature.device))
                                                : signature.operands[slot];
      words.push_back(Key::word(*own, kind == Argument::fixed ? signature.shared[slot] : not_shared));
    }
    inferred.push_back(&signature.table->get(step.primitive, step.attributes, words));
    const uint32_t end = &step == &steps.back() ? frame_size : (&step)[1].offset;
    if (inferred.back()->bytes > (end - step.offset) * sizeof(float)) {
      fail(Fault::value, "expected the types that were traced");
    }
  }
  return inferred;
}

Type Call::infer(Signature& signature) const {
  const uint32_t count = rounds_of(signature);
  signature.set_plan(infer_steps(signature));
  for (const Signature* step : signatures_in(signature)) {
    signature.batch_key = hash_step(signature.batch_key, 1 + step->batch_class->id);
    signature.work += count * step->work;
    signature.deferred_rows = std::max(signature.deferred_rows, count * step->deferred_rows);
  }
  signature.is_call = signature.is_product = true;
  signature.gain = Signature::Gain::much;
  signature.pieces = pieces_, signature.period = frame_size;
  return Shape{int64_t(count) * frame_size};
}

void Call::forward(Batch& batch) const {
  Lowering lowering(*this, batch);
  for (uint32_t round = 0; round < lowering.rounds; ++round) {
    for (size_t step = 0; step < steps.size(); ++step) {
      lowering.add<false>(step, round);
      lowering.run("forward", &Primitive::forward);
    }
  }
}

void Call::backward(Batch& batch) const {
  Lowering lowering(*this, batch);
  for (uint32_t round = lowering.rounds; round-- > 0;) {
    for (size_t step = steps.size(); step-- > 0;) {
      // The gradient of a matrix that is no weight cannot wait.
      if (const Signature& own = lowering.signature_of(step); own.is_product && !own.deferred_rows) {
        lowering.add<true>(step, round);
        lowering.run("weight gradient", &Primitive::backward_deferred);
      }
      lowering.add<true>(step, round);
      lowering.run("backward", &Primitive::backward);
    }
  }
}

void Call::backward_deferred(Batch& batch) const {
  Lowering lowering(*this, batch);
  for (size_t step = 0; step < steps.size(); ++step) {
    if (lowering.signature_of(step).deferred_rows == 0) continue;
    for (uint32_t round = 0; round < lowering.rounds; ++round) lowering.add<true>(step, round);
    lowering.run("weight gradient", &Primitive::backward_deferred);
  }
}

}  // namespace plait

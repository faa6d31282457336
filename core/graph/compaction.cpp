#include "graph/compaction.h"

#include "backend/device.h"

namespace plait {
namespace {

// Signatures are slow to work out, so this many are kept though no node has them.
constexpr size_t spare_signatures = 2048;

// A failed node runs again when it is read, and a shared node is found again by its signature.
bool keeps_operands(const Node& node) {
  return node.signature && (node.state == Node::State::failed || node.is_shared());
}

}  // namespace

// Operands lie before their users, so one pass from the end finds all that is reached.
Compaction::Compaction(Tape& tape) : tape_(tape), new_ids_(tape.size(), no_node) {
  constexpr NodeId reached = 0;
  for (auto id = NodeId(tape.size()); id-- > 0;) {
    if (new_ids_[id] != reached && !is_root(id)) {
      moves_shared_nodes_ |= tape[id].is_shared();
      continue;
    }
    survivors_.push_back(id);
    if (!keeps_operands(tape[id])) continue;
    for (Operand input : tape[id].inputs()) new_ids_[input.node] = reached;
  }
  std::ranges::reverse(survivors_);
  for (NodeId id = 0; id < survivors_.size(); ++id) {
    const Node& node = tape[survivors_[id]];
    new_ids_[survivors_[id]] = id;
    moves_shared_nodes_ |= node.is_shared() && survivors_[id] != id;
    keeps_failed_nodes_ |= node.state == Node::State::failed;
  }
}

bool Compaction::is_root(NodeId id) const {
  const Node& node = tape_[id];
  if (node.handles > 0) return true;
  if (node.is_shared()) return !node.signature || node.signature->only_node == id;
  // A constant that the user still holds costs nothing to keep, and may well be used again.
  return node.kind == Node::Kind::constant && tape_.sources_[node.source].array.use_count() > 1;
}

void Compaction::apply(const std::function<void(Node&)>& release) {
  copy_nodes();
  copy_sources();
  if (moves_shared_nodes_ || tape_.signatures.size() > 2 * survivors_.size() + spare_signatures) {
    renew_signatures();
  }
  for (NodeId id = 0; id < tape_.size(); ++id) {
    if (new_ids_[id] == no_node) release(tape_[id]);
  }
  tape_.nodes_ = std::move(nodes_);
  tape_.operands_ = std::move(operands_);
  tape_.sources_ = std::move(sources_);
  tape_.source_index_ = std::move(source_index_);
  tape_.constant_bytes_ = constant_bytes_;
  tape_.bound_sources_ = tape_.bound_sources_ > 0 ? tape_.sources_.size() : 0;
}

void Compaction::copy_nodes() {
  nodes_.reserve_more(survivors_.size());
  for (NodeId id : survivors_) {
    const Node& old = tape_[id];
    Node& node = nodes_.append(old);
    node.uses = 0;
    if (keeps_operands(old)) {
      node.operands = operands_.allocate(old.inputs().size());
      std::ranges::copy(old.inputs(), node.operands);
      for (Operand& input : node.inputs()) {
        input.node = new_ids_[input.node];
        nodes_[input.node].uses += node.state == Node::State::failed;
      }
    } else if (old.signature) {
      node.kind = Node::Kind::result;
      node.signature = nullptr;
      node.buffer = {old.signature->bytes, old.signature->device->number};
    }
  }
}

void Compaction::copy_sources() {
  for (const Tape::Source& old : tape_.sources_) {
    if (new_ids_[old.leaf.node] == no_node) continue;
    const auto index = uint32_t(sources_.size());
    Tape::Source& source = sources_.emplace_back(old);
    source.leaf.node = new_ids_[old.leaf.node];
    nodes_[source.leaf.node].source = index;
    source_index_.insert(source.hash(), index);
    if (!source.weights) constant_bytes_ += source.array->type.bytes();
  }
}

// A signature names its shared operands by their places, so the survivors' are worked out afresh.
void Compaction::renew_signatures() try {
  tape_.signatures.swap_entries(old_signatures_);
  std::vector<uint64_t> words;
  std::vector<const Signature*> shared_signatures;
  for (NodeId id = 0; id < nodes_.size(); ++id) {
    const Signature* old = nodes_[id].signature;
    if (!old) continue;
    words.clear();
    for (size_t slot = 0; slot < old->operands.size(); ++slot) {
      const NodeId input = nodes_[id].operands[slot].node;
      const SharedId shared = old->is_shared(slot) ? nodes_[input].shared_id(input) : not_shared;
      words.push_back(Signatures::Key::word(*old->operands[slot], shared));
    }
    const Signature& renewed = tape_.signatures.get(old->primitive, old->attributes, words);
    nodes_[id].signature = &renewed;
    if (old->only_node != survivors_[id]) continue;
    renewed.only_node = id;
    shared_signatures.push_back(&renewed);
  }
  tape_.shared_signatures_ = std::move(shared_signatures);
} catch (...) {
  tape_.signatures.swap_entries(old_signatures_);
  throw;
}

}  // namespace plait

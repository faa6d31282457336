#include "bindings/export.h"

#include "bindings/arrays.h"
#include "bindings/custom.h"
#include "ops/elementwise.h"
#include "ops/matrix_product.h"

namespace plait {
namespace {

nb::tuple describe(const Type& type) {
  return nb::make_tuple(shape_tuple(type.shape), int(type.dtype));
}

// node -> (its value, its parameter or None)
nb::dict export_leaves(Graph& graph) {
  Tape& tape = graph.tape();
  nb::dict leaves;
  for (uint32_t index = 0; index < tape.sources().size(); ++index) {
    const Tape::Source& source = tape.sources()[index];
    std::shared_ptr<Array> array =
        source.weights ? tape.snapshot()->whole(*source.weights) : source.array;
    const nb::handle parameter = source.weights ? graph.parameter_at(index) : nb::none();
    leaves[nb::int_(source.leaf.node)] = nb::make_tuple(to_numpy(array, false), parameter);
  }
  for (NodeId id = 0; id < tape.size(); ++id) {
    const Node& node = tape[id];
    for (size_t slot = 0; node.signature && slot < node.signature->operands.size(); ++slot) {
      const NodeId input = node.operands[slot].node;
      if (tape[input].kind != Node::Kind::literal) continue;
      const auto array =
          Array::from_host({{}, node.signature->operands[slot]->dtype}, &tape[input].literal);
      leaves[nb::int_(input)] = nb::make_tuple(to_numpy(array, false), nb::none());
    }
  }
  return leaves;
}

// A compiled function records nodes that the passes have made. A fused one's last attribute is its
// list of (function, arguments), and a merged product's is the slot of the input that its parts
// share.
void describe_passes(const Signature& signature, nb::list& attributes) {
  const auto* elementwise = dynamic_cast<const Elementwise*>(signature.primitive.get());
  if (elementwise && elementwise->is_fused()) {
    nb::list calls;
    for (const auto& [function, arguments] : elementwise->formula.calls) {
      nb::list given;
      for (size_t k = 0; k < function->arity; ++k) given.append(arguments[k]);
      calls.append(nb::make_tuple(function->name, given));
    }
    attributes.append(calls);
  } else if (signature.is_product && signature.parts > 1) {
    attributes.append(signature.plan<MatrixProduct::Plan>().rows_slot);
  }
}

// The fields of Python's `RecordedNodes`. The members have one signature.
nb::tuple export_nodes(const Tape& tape, std::span<const NodeId> members, size_t batch) {
  const Signature& signature = *tape[members[0]].signature;
  nb::list attributes, types, nodes, operands;
  for (int64_t value : signature.attributes) attributes.append(value);
  describe_passes(signature, attributes);
  for (NodeId id : members) nodes.append(id);
  for (size_t slot = 0; slot < signature.operands.size(); ++slot) {
    nb::list places;
    for (NodeId id : members) {
      const Operand operand = tape[id].operands[slot];
      places.append(nb::make_tuple(operand.node, operand.offset));
    }
    types.append(describe(*signature.operands[slot]));
    operands.append(places);
  }
  const auto* custom = dynamic_cast<const Custom*>(signature.primitive.get());
  return nb::make_tuple(signature.primitive->name, custom ? custom->rule : nb::none(), attributes,
                        nodes, operands, types, describe(*signature.result), signature.parts,
                        batch);
}

// Each batch, split by signature.
nb::list export_batches(const Tape& tape, const Schedule& schedule) {
  nb::list groups;
  for (size_t batch = 0; batch < schedule.batches.size(); ++batch) {
    std::unordered_map<const Signature*, size_t> numbers;
    std::vector<std::vector<NodeId>> members;
    for (NodeId id : schedule.batches[batch]) {
      const auto [entry, is_new] = numbers.try_emplace(tape[id].signature, members.size());
      if (is_new) members.emplace_back();
      members[entry->second].push_back(id);
    }
    for (const auto& alike : members) groups.append(export_nodes(tape, alike, batch));
  }
  return groups;
}

// node -> (its shape, its parameter or None)
nb::dict outline_leaves(Graph& graph) {
  nb::dict leaves;
  for (uint32_t index = 0; index < graph.tape().sources().size(); ++index) {
    const Tape::Source& source = graph.tape().sources()[index];
    const nb::handle parameter = source.weights ? graph.parameter_at(index) : nb::none();
    leaves[nb::int_(source.leaf.node)] =
        nb::make_tuple(shape_tuple(source.leaf.type->shape), parameter);
  }
  return leaves;
}

nb::tuple export_with(Graph& graph, nb::dict (*leaves)(Graph&)) {
  const Graph::Use use(graph);
  nb::tuple exported;
  graph.evaluator().with_recorded_schedule([&](const Schedule& schedule) {
    exported = nb::make_tuple(leaves(graph), export_batches(graph.tape(), schedule));
  });
  return exported;
}

}  // namespace

nb::tuple export_graph(Graph& graph) { return export_with(graph, export_leaves); }
nb::tuple export_outline(Graph& graph) { return export_with(graph, outline_leaves); }

std::map<std::string, std::pair<size_t, size_t>> tally(Graph& graph) {
  Graph::Use use(graph);
  std::map<std::string, std::pair<size_t, size_t>> counts;
  graph.evaluator().with_recorded_schedule([&](const Schedule& schedule) {
    for (auto members : schedule.batches) {
      auto& [nodes, batches] = counts[graph.tape()[members[0]].signature->primitive->name];
      nodes += members.size();
      ++batches;
    }
  });
  return counts;
}

}  // namespace plait

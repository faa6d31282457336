#include "bindings/export.h"

#include "base/error.h"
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

nb::list attributes_of(const Signature& signature) {
  nb::list attributes;
  for (int64_t value : signature.attributes) attributes.append(value);
  describe_passes(signature, attributes);
  return attributes;
}

nb::object custom_rule_of(const Signature& signature) {
  const auto* custom = dynamic_cast<const Custom*>(signature.primitive.get());
  return custom ? custom->rule : nb::none();
}

// The fields of Python's `RecordedNodes`. The members have one signature.
nb::tuple export_nodes(const Tape& tape, std::span<const NodeId> members, size_t batch) {
  const Signature& signature = *tape[members[0]].signature;
  nb::list types, nodes, operands;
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
  return nb::make_tuple(signature.primitive->name, custom_rule_of(signature),
                        attributes_of(signature), nodes, operands, types,
                        describe(*signature.result), signature.parts, batch);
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

// The name of the primitive that does the same, where there is one.
const char* name_of(Opcode opcode) {
  using enum Opcode;
  // clang-format off
  static constexpr std::pair<Opcode, const char*> names[] = {
      {random, "random"}, {negate, "negative"}, {absolute, "abs"}, {square_root, "sqrt"},
      {exp, "exp"}, {expm1, "expm1"}, {log, "log"}, {log1p, "log1p"}, {tanh, "tanh"},
      {sigmoid, "sigmoid"}, {erf, "erf"}, {gelu, "gelu"}, {log_gamma, "lgamma"}, {sin, "sin"},
      {cos, "cos"}, {floor, "floor"}, {add, "add"}, {subtract, "subtract"}, {multiply, "multiply"},
      {divide, "divide"}, {power, "power"}, {floor_divide, "floor_divide"},
      {remainder, "remainder"}, {maximum, "maximum"}, {minimum, "minimum"}, {less, "less"},
      {less_equal, "less_equal"}, {equal, "equal"}, {tanh_gradient, "tanh_gradient"},
      {sigmoid_gradient, "sigmoid_gradient"}, {gelu_gradient, "gelu_gradient"}, {select, "where"}};
  // clang-format on
  for (const auto& [known, name] : names) {
    if (known == opcode) return name;
  }
  fail(Fault::value, "expected an opcode that has a name, got number ", int(opcode));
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

nb::object export_derivative(const std::string& name) {
  const auto function = std::ranges::find(all_functions(), name, &Function::name);
  if (function == all_functions().end()) return nb::none();
  const auto [expression, targets] = Formula::of(*function).backward();
  std::vector<nb::object> registers(ScalarExpression::most_registers);
  for (const Instruction& instruction : expression.code) {
    nb::object& result = registers[instruction.result];
    if (instruction.opcode == Opcode::input) {
      result = nb::int_(expression.inputs[instruction.input]);
    } else if (instruction.opcode == Opcode::constant) {
      result = nb::float_(instruction.constant);
    } else {
      nb::list call;
      call.append(name_of(instruction.opcode));
      for (size_t k = 0; k < operand_count(instruction.opcode); ++k) {
        call.append(registers[instruction.operands[k]]);
      }
      result = nb::tuple(call);
    }
  }
  nb::list trees;
  for (size_t slot = 0; slot < function->arity; ++slot) {
    const size_t output = std::ranges::find(targets, slot) - targets.begin();
    trees.append(output < targets.size() ? registers[expression.outputs[output]] : nb::none());
  }
  return trees;
}

TapeReader::TapeReader(PyTypeObject* tensor_class, nb::object owner,
                       std::vector<Views::Tensor> targets)
    : class_(nb::borrow(reinterpret_cast<PyObject*>(tensor_class))),
      owner_(std::move(owner)),
      graph_(nb::cast<Graph&>(owner_)),
      targets_(std::move(targets)) {
  if (!targets_.empty()) first_ = no_node;
  for (const auto& [ref, view] : targets_) {
    leads_[ref.node] = true;
    first_ = std::min(first_, ref.node);
  }
}

nb::object TapeReader::tensor(Ref ref, Views::Id view) const {
  return Handle::make(reinterpret_cast<PyTypeObject*>(class_.ptr()),
                      Handle::InGraph{graph_.add_handle(ref), owner_, &graph_, view});
}

nb::list TapeReader::targets() const {
  const Graph::Use use(graph_);
  nb::list tensors;
  for (const auto& [ref, view] : targets_) tensors.append(tensor(ref, view));
  return tensors;
}

bool TapeReader::leads_on(nb::handle tensor) {
  const Graph::Use use(graph_);
  graph_.evaluator().undo_rewrites(first_);
  return leads_from(Handle::of(tensor).operand_in(graph_, false).node);
}

bool TapeReader::is_made_from(nb::handle tensor, nb::handle target) const {
  const Graph::Use use(graph_);
  return graph_.views.is_made_from(Handle::of(tensor).view(), Handle::of(target).view());
}

// Depth first, with a stack of its own, since a graph may be a million nodes deep.
bool TapeReader::leads_from(NodeId root) {
  const Tape& tape = graph_.tape();
  if (targets_.empty()) return tape[root].needs_gradient;
  const auto is_open = [&](NodeId id) {
    const Signature* signature = tape[id].signature;
    return id > first_ && signature && signature->differentiable &&
           signature->result->dtype == DType::float32 && !leads_.contains(id);
  };
  const auto is_known_to_lead = [&](NodeId id) {
    const auto found = leads_.find(id);
    return found != leads_.end() && found->second;
  };
  for (std::vector<NodeId> stack{root}; !stack.empty();) {
    const NodeId id = stack.back();
    if (is_open(id)) {
      const size_t height = stack.size();
      bool leads = false;
      for (Operand input : tape[id].inputs()) {
        if (is_open(input.node)) stack.push_back(input.node);
        leads |= is_known_to_lead(input.node);
      }
      if (stack.size() > height) continue;
      leads_[id] = leads;
    }
    stack.pop_back();
  }
  return is_known_to_lead(root);
}

nb::object TapeReader::node(NodeId id) {
  const Graph::Use use(graph_);
  // Each time, since another thread may have read a value meanwhile.
  graph_.evaluator().undo_rewrites(first_);
  const Tape& tape = graph_.tape();
  const Node& node = tape[id];
  if (!node.signature) {
    if (!targets_.empty()) return nb::none();
    graph_.refuse_lost_gradient(id);
    return node.kind == Node::Kind::constant ? nb::none()
                                             : nb::borrow(graph_.parameter_at(node.source));
  }
  if (tape.has_lost_weights_of(id)) {
    fail(Fault::state, "expected the weights that gave the loss, but they have changed since");
  }
  const Signature& signature = *node.signature;
  const std::vector<Views::Id> views = graph_.views.of_operands(tape, id);
  nb::list operands, wanted, results;
  for (size_t slot = 0; slot < signature.operands.size(); ++slot) {
    const Ref operand{node.operands[slot], signature.operands[slot]};
    operands.append(tensor(operand, views[slot]));
    wanted.append(signature.differentiable && operand.type->dtype == DType::float32 &&
                  leads_from(operand.node));
  }
  for (uint32_t part = 0; part < signature.parts; ++part) {
    results.append(tensor({{id, part * uint32_t(signature.result->size)}, signature.result}, 0));
  }
  return nb::make_tuple(signature.primitive->name, custom_rule_of(signature),
                        attributes_of(signature), operands, wanted, results);
}

}  // namespace plait

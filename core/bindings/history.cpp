#include "bindings/history.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "bindings/random.h"
#include "bindings/recording.h"
#include "ops/registry.h"

namespace plait {
namespace {

// A program may compute outside graphs for ever, so histories have limits: one on each, which also
// bounds the recursion here, and one on the memory of all of them.
constexpr size_t deepest = 2048, most_bytes = 32 << 20;
std::atomic<size_t> bytes_held{0};
std::atomic<uint64_t> histories_made{0};

constexpr char changed[] = "from weights that have changed since";
constexpr char too_long[] = "by more work than plait keeps a record of";

}  // namespace

std::shared_ptr<History> History::of(const std::shared_ptr<const Primitive>& primitive,
                                     std::span<const int64_t> attributes,
                                     std::span<PyObject* const> operands, size_t part,
                                     uint64_t steps) {
  std::shared_ptr<History> made(new History);
  made->is_view_ = primitive->name == "reshape" || primitive->name == "strided" ||
                   (primitive->name == "take" && attributes[0] == 0 && PyLong_Check(operands[1]));
  size_t bytes = sizeof(History) + operands.size() * sizeof(Input);
  made->inputs_.reserve(operands.size());
  for (PyObject* operand : operands) {
    Input& input = made->inputs_.emplace_back(Input{nullptr, nb::borrow(operand)});
    const Handle* handle = Handle::or_null(operand);
    if (!handle) continue;
    const auto* constant = std::get_if<Handle::Constant>(&handle->target);
    const History* before = constant ? constant->history.get() : nullptr;
    if (!constant) {
      made->trains_ |= input.trains = handle->parameter()->requires_grad;
    } else if (before && (before->trains_ || before->is_of_parameters_alone_)) {
      input = {constant->history};
      made->trains_ |= before->trains();
      made->is_view_ &= before->is_view_;
      made->is_of_parameters_alone_ &= before->is_of_parameters_alone_;
      made->depth_ = std::max(made->depth_, before->depth_ + 1);
      if (before->how_lost_) made->how_lost_ = before->how_lost_;
    } else {
      made->is_view_ = made->is_of_parameters_alone_ = false;
      bytes += (*constant)->type.bytes();
    }
  }
  // What is made of frozen parameters alone may yet be tied to them.
  if (!made->trains_ && !made->is_of_parameters_alone_) return nullptr;
  made->primitive_ = primitive;
  made->attributes_.assign(attributes.begin(), attributes.end());
  made->part_ = part, made->steps_ = steps, made->number_ = ++histories_made;
  bytes_held += made->bytes_ = bytes;
  made->limit_size();
  return made;
}

std::shared_ptr<History> History::lost(std::string how) {
  std::shared_ptr<History> made(new History);
  made->how_lost_ = std::make_shared<const std::string>(std::move(how));
  made->trains_ = true;
  made->is_view_ = made->is_of_parameters_alone_ = false;
  return made;
}

History::~History() { bytes_held -= bytes_; }

void History::limit_size() {
  const auto is_lost = [](const Input& input) {
    return input.history && !input.history->primitive_;
  };
  const bool has_room = bytes_held <= most_bytes || (is_of_parameters_alone_ && depth_ <= 8);
  if (has_room && depth_ <= deepest && std::ranges::none_of(inputs_, is_lost)) return;
  primitive_ = nullptr;
  inputs_ = std::vector<Input>();
  is_view_ = is_of_parameters_alone_ = false;
  bytes_held -= std::exchange(bytes_, 0);
}

const Weights& History::viewed() const {
  const Input& input = inputs_[0];
  return input.history ? input.history->viewed() : *Handle::of(input.object).parameter();
}

// Whether the graph sees the weights that each operation saw.
bool History::holds_in(Graph& graph, std::unordered_set<const History*>& checked) const {
  if (graph.replayed.contains(number_) || !checked.insert(this).second) return true;
  const uint64_t steps = std::min(steps_, graph.tape().snapshot()->steps());
  return std::ranges::all_of(inputs_, [&](const Input& input) {
    if (const History* before = input.history.get()) {
      // A tied view was read afresh by this operation, and not when it was made.
      return before->follows_parameter() ? !before->viewed().changed_after(steps)
                                         : before->holds_in(graph, checked);
    }
    const Handle* handle = Handle::or_null(input.object);
    const auto* weights = handle ? std::get_if<Handle::Parameter>(&handle->target) : nullptr;
    // PyTorch's optimizers write to weights without a step.
    const auto is_lent = [&] {
      return nb::getattr(input.object, "_hogwild", Py_False).is(Py_True);
    };
    return !weights || !((*weights)->changed_after(steps) || is_lent());
  });
}

Ref History::operand_in(Graph& graph, const std::shared_ptr<Array>& value) const {
  Tape& tape = graph.tape();
  if (follows_parameter()) return replay(graph, true);
  if (graph.is_trace) fail(Fault::state, "expected no tensor that was computed outside a graph");
  if (!is_tied_ && !(trains_ && tape.with_gradients)) return tape.constant(value);
  std::unordered_set<const History*> checked;
  const bool holds = primitive_ && holds_in(graph, checked);
  if (is_tied_ && !holds) {
    fail(Fault::state,
         "expected a module's attribute to be current, got one that was computed from weights that "
         "have changed since; compute it in __call__, or keep plait.tensor(x) for a constant");
  }
  if (!tape.with_gradients) return tape.constant(value);
  if (holds) return with_value(graph, value);
  const size_t size_before = tape.size();
  const Ref leaf = tape.constant(value, true);
  const char* how = how_lost_ ? how_lost_->c_str() : primitive_ ? changed : too_long;
  if (leaf.node >= size_before) graph.note_lost_gradient(leaf.node, how);
  return leaf;
}

// The value stays as it is, though the graph may round otherwise, or a custom operation differ.
Ref History::with_value(Graph& graph, const std::shared_ptr<Array>& value) const {
  if (const auto known = graph.replayed.find(number_); known != graph.replayed.end()) {
    if (known->second.has_value) return known->second.ref;
  }
  Ref operands[] = {graph.tape().constant(value), replay(graph, false)};
  const Ref result = graph.tape()
                         .record(find_primitive("straight_through"), std::array<int64_t, 1>{},
                                 std::span<Ref>(operands))
                         .first;
  graph.add_handle(result);
  graph.replayed[number_] = {result, true};
  return result;
}

// If it `follows`, its parameter is used as any other is. The tape shares those nodes by itself.
Ref History::replay(Graph& graph, bool follows) const {
  follows |= follows_parameter();
  if (const auto known = graph.replayed.find(number_); !follows && known != graph.replayed.end()) {
    return known->second.ref;
  }
  std::vector<Ref> operands;
  for (const Input& input : inputs_) {
    const bool by_rows = operands.empty() && primitive_->reads_rows(attributes_);
    const Handle* handle = input.history ? nullptr : Handle::or_null(input.object);
    if (input.history) {
      operands.push_back(input.history->replay(graph, follows));
    } else if (!handle) {
      operands.push_back(record_number(graph.tape(), input.object.ptr()));
    } else if (const auto* weights = std::get_if<Handle::Parameter>(&handle->target)) {
      const bool trains = (*weights)->requires_grad && (follows || input.trains);
      operands.push_back(graph.parameter(input.object, *weights, by_rows, trains).ref());
    } else {
      operands.push_back(graph.tape().constant(handle->constant()));
    }
  }
  Ref result = graph.tape().record(primitive_, attributes_, operands).first;
  result.offset += uint32_t(part_ * result.type->size);
  if (follows) return result;
  graph.add_handle(result);  // The constant may be used again, so no pass may remove its node.
  graph.replayed[number_] = {result, false};
  return result;
}

void History::list_parameters(nb::list& found) const {
  std::unordered_set<const History*> seen;
  for (std::vector<const History*> waiting{this}; !waiting.empty();) {
    const History& history = *waiting.back();
    waiting.pop_back();
    for (const Input& input : history.inputs_) {
      if (input.history && seen.insert(input.history.get()).second) {
        waiting.push_back(input.history.get());
      }
      if (input.trains) found.append(input.object);
    }
  }
}

nb::tuple History::describe_view() const {
  const Input& input = inputs_[0];
  const nb::tuple described =
      input.history ? input.history->describe_view() : nb::make_tuple(input.object, nb::list());
  const nb::object given = inputs_.size() > 1 ? inputs_[1].object : nb::cast(attributes_);
  nb::borrow<nb::list>(described[1]).append(nb::make_tuple(primitive_->name, given));
  return described;
}

std::shared_ptr<Array> History::current_value() const {
  Graph graph(default_pool(), false, true, false);
  // An example of `plait.map` reads its own version, as it does of the parameter.
  if (const nb::object current = this_threads(current_graph_variable()); current && example_key()) {
    graph.share_weights_of(nb::cast<Graph&>(current));
  }
  const auto record = [&] {
    const Graph::Use use(graph);
    return graph.add_handle(replay(graph, true));
  };
  return graph.read(record(), false);
}

}  // namespace plait

// DyNet's `backward` and `update`. Gradients wait beside their parameters between the two. Each is
// one native call, so no signal handler sees half of it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <map>

#include "base/error.h"
#include "base/process.h"
#include "bindings/arrays.h"
#include "bindings/dynet/graphs.h"
#include "bindings/module/bind.h"
#include "bindings/optimizer_step.h"

namespace plait {
namespace {

using namespace nb::literals;

// Guards every parameter's notes, so that an update takes all of a backward pass or none of it.
std::mutex& pending_mutex() {
  struct Pending {
    std::mutex mutex;
  };
  return immortal<Pending>().mutex;
}

// What DyNet's API keeps with a parameter.
struct ParameterNotes {
  GradientSum pending;  // The gradient since the last update.
  bool updated = true;  // Whether trainers apply it.
  bool has_had_gradient = false;
};

// They are made at first use, and need the `pending_mutex`.
ParameterNotes& notes_of(Weights& weights) {
  auto* notes = std::any_cast<ParameterNotes>(&weights.notes);
  return notes ? *notes : weights.notes.emplace<ParameterNotes>();
}

Weights& weights_in(nb::handle parameter) { return *Handle::of(parameter).parameter(); }

const Array* rows_in(const GradientResult& result, uint32_t source) {
  const auto found = std::ranges::find(result.parameters, source, &Gradient::source);
  return found == result.parameters.end() ? nullptr : found->rows.get();
}

// Spares most steps a pass over the tape. With no list of indices each lookup is of one row, so a
// table that has as many rows with a gradient as lookups has none that is idle.
bool may_have_idle_rows(const Tape& tape, const GradientResult& result) {
  return std::ranges::any_of(tape.sources(), [&](const Tape::Source& source) {
    const Node& leaf = tape[source.leaf.node];
    if (leaf.kind != Node::Kind::table) return source.leaf.type->dtype == DType::int64;
    const Array* rows = rows_in(result, leaf.source);
    return !rows || rows->type.size != leaf.uses;
  });
}

// By a table's source, the rows that some nodes look up and that have no gradient in `result`.
std::map<uint32_t, std::vector<int64_t>> idle_rows(const Tape& tape, NodeRange nodes,
                                                   const GradientResult& result) {
  std::map<uint32_t, std::vector<int64_t>> idle;
  if (!may_have_idle_rows(tape, result)) return idle;
  for (NodeId id = nodes.first; id < nodes.end; ++id) {
    const Node& node = tape[id];
    if (!node.signature || !node.signature->indices || node.state != Node::State::ready) continue;
    const Node& table = tape[node.operands[0].node];
    if (table.kind != Node::Kind::table) continue;
    const Array* rows = rows_in(result, table.source);
    const Ref indices{node.operands[1], node.signature->operands[1]};
    const auto* first = reinterpret_cast<const int64_t*>(tape.read(indices));
    for (const int64_t row : std::span(first, indices.type->size)) {
      if (!rows ||
          !std::ranges::binary_search(std::span(rows->data<int64_t>(), rows->type.size), row)) {
        idle[table.source].push_back(row);
      }
    }
  }
  return idle;
}

// DyNet steps every row that was looked up before the loss, whether or not the loss uses it. That
// matters to a rule with momentum, once the table has been trained.
void add_zeros(Weights& table, std::vector<int64_t>& rows) {
  if (!notes_of(table).has_had_gradient || table.type.shape.rank() < 2) return;
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  const auto count = int64_t(rows.size()), width = int64_t(table.type.size) / table.type.shape[1];
  notes_of(table).pending.add({Array::from_host(Type({count}, DType::int64), rows.data()),
                               Array::zeros(Type({count, width}), table.device())});
}

// Gives NotImplemented unless the loss is one number of a graph.
nb::object accumulate(nb::handle loss, bool full) try {
  const Handle::InGraph* place = Handle::of(loss).in_graph();
  if (!place || place->ref.type->size != 1) return nb::not_implemented();
  Graph& graph = *place->graph;
  const Graph::Use use(graph);
  GradientResult result = graph.backward({.seeds = {{graph.find(*place), nullptr}}});
  auto idle = idle_rows(graph.tape(), remember_loss(graph, *place, full), result);
  {
    const WithoutPython outside(graph.tape().work() >= work_worth_leaving);
    const std::lock_guard lock(pending_mutex());
    for (auto& [source, rows, values, sum_squares] : result.parameters) {
      Weights& weights = *graph.tape().sources()[source].weights;
      notes_of(weights).pending.add({std::move(rows), std::move(values), sum_squares});
      notes_of(weights).has_had_gradient = true;
    }
    for (auto& [source, rows] : idle) add_zeros(*graph.tape().sources()[source].weights, rows);
  }
  return nb::none();
} catch (const Error& error) {
  throw error.in("backward");
}

// Gives (parameter, rows, values, sum of squares) for each parameter that has a pending gradient.
nb::list pending_gradients(nb::handle tensor_class, nb::tuple parameters, bool take) {
  PyTypeObject* type = Handle::checked_class(tensor_class);
  std::vector<std::pair<nb::handle, GradientTerm>> totals;
  {
    const std::lock_guard lock(pending_mutex());
    for (nb::handle parameter : parameters) {
      GradientSum& pending = notes_of(weights_in(parameter)).pending;
      if (!pending.empty()) totals.emplace_back(parameter, pending.total());
      if (take) pending = {};
    }
  }
  nb::list found;
  for (const auto& [parameter, total] : totals) {
    found.append(nb::make_tuple(parameter, total.rows ? Handle::make(type, total.rows) : nb::none(),
                                Handle::make(type, total.values), total.sum_squares));
  }
  return found;
}

void add_pending(nb::handle parameter, nb::handle entry) {
  GradientTerm term = gradient_term(entry);
  const std::lock_guard lock(pending_mutex());
  notes_of(weights_in(parameter)).pending.add(std::move(term));
}

void zero(const Frontend& frontend, nb::handle parameter) {
  release_weights(frontend);
  const std::shared_ptr<Weights>& weights = Handle::of(parameter).parameter();
  const WithoutPython outside(weights->type.size >= work_worth_leaving);
  assign_weights({weights}, {Array::zeros(weights->type.shape, weights->device())});
  const std::lock_guard lock(pending_mutex());
  notes_of(*weights).pending = {};
}

// The gradients of one call of a trainer's `update`.
class TakenGradients {
 public:
  // Takes the pending gradients, or else the `given` ones: a dict of entries by parameter.
  TakenGradients(nb::tuple parameters, nb::tuple tables, nb::handle given) {
    members_.reserve(parameters.size() + tables.size());
    for (const nb::tuple& group : {parameters, tables}) {
      for (nb::handle parameter : group) {
        members_.push_back({parameter, &weights_in(parameter), group.is(tables)});
        if (given.is_none()) continue;
        const nb::object entry = given.attr("get")(parameter);
        if (!entry.is_none()) members_.back().gradient.add(gradient_term(entry));
      }
    }
    const std::lock_guard lock(pending_mutex());
    for (Member& member : members_) {
      ParameterNotes& notes = notes_of(*member.weights);
      member.updated = notes.updated;
      if (given.is_none()) std::swap(member.gradient, notes.pending);
    }
  }

  // After a failure, so that the next update can still take this step.
  void give_back() {
    const std::lock_guard lock(pending_mutex());
    for (Member& member : members_) notes_of(*member.weights).pending.add(member.gradient, 1);
  }

  // A rule with state moves a parameter even without a gradient. Unless updates are `sparse`, it
  // also moves the rows of a table that were not looked up.
  void add_to(OptimizerStep& step, bool has_state, bool sparse) {
    for (Member& member : members_) {
      const bool moves_whole = has_state && !(member.is_table && sparse);
      if (!member.updated || (member.gradient.empty() && !moves_whole)) continue;
      GradientTerm gradient = member.gradient.empty() ? GradientTerm{} : member.gradient.total();
      if (gradient.rows && moves_whole) {
        const auto zeros = Array::zeros(member.weights->type, gradient.values->device);
        gradient = add_terms(std::array{GradientTerm{nullptr, zeros}, gradient});
      }
      // The two holders are the member and the copy here.
      const bool unshared = gradient.values.use_count() == 2;
      step.add(member.parameter, std::move(gradient), unshared);
    }
  }

  std::vector<Weights*> unfrozen_weights() const {
    std::vector<Weights*> all;
    for (const Member& member : members_) {
      if (member.updated) all.push_back(member.weights);
    }
    return all;
  }

 private:
  struct Member {
    nb::handle parameter;
    Weights* weights;
    bool is_table, updated = true;
    GradientSum gradient;
  };

  SmallVector<Member> members_;
};

// Gives None, or else a parameter whose gradient is not finite. Then no weight has changed, and the
// gradients have been dropped.
nb::object update(const Frontend& frontend, nb::handle tensor_class, nb::handle trainer,
                  nb::handle stepper, std::string_view rule, Coefficients coefficients, float rate,
                  float scale, nb::list parameters, nb::list tables, std::optional<double> max_norm,
                  bool sparse, double decay, nb::handle given) try {
  static const nb::handle updates = PyUnicode_InternFromString("_updates");
  static const nb::handle clips = PyUnicode_InternFromString("_clips");
  release_weights(frontend);
  // DyNet's momentum holds a velocity that the rate has already scaled.
  (rule == "momentum" ? coefficients.gain : coefficients.rate) = rate;
  // Copies, since another thread could change the lists.
  const nb::tuple held_parameters(parameters), held_tables(tables);
  TakenGradients gradients(held_parameters, held_tables, given);
  OptimizerStep step(scale, max_norm);
  try {
    gradients.add_to(step, update_rules[find_update_rule(rule)].states > 0, sparse);
    if (nb::object parameter = step.not_finite(); !parameter.is_none()) return parameter;
    step.take(tensor_class, stepper, {&coefficients, 1});
  } catch (...) {
    if (given.is_none()) gradients.give_back();
    throw;
  }
  const nb::object counts = checked(PyObject_GenericGetDict(trainer.ptr(), nullptr));
  increment(counts, updates);
  if (step.clips()) increment(counts, clips);
  if (decay > 0) scale_weights(gradients.unfrozen_weights(), 1 - decay);
  return nb::none();
} catch (const Error& error) {
  throw error.in("update");
}

}  // namespace

void bind_dynet_trainer(nb::module_& module) {
  module.def("accumulate", accumulate, nb::arg(), nb::arg() = false);
  module.def("pending_gradients", pending_gradients);
  module.def("add_pending", add_pending);
  const auto given = nb::arg();
  const auto optional = nb::arg().none();
  module.def("trainer_update", update, given, given, given, given, given, given, given, given,
             given, given, optional, given, given, optional);
  module.def("is_updated", [](nb::handle parameter) {
    const std::lock_guard lock(pending_mutex());
    return notes_of(weights_in(parameter)).updated;
  });
  module.def("set_updated", [](nb::handle parameter, bool value) {
    const std::lock_guard lock(pending_mutex());
    notes_of(weights_in(parameter)).updated = value;
  });
  module.def("scale_weights", [](const Frontend& frontend, nb::handle parameter, double factor) {
    release_weights(frontend);
    scale_weights({&weights_in(parameter)}, factor);
  });
  module.def("stored_weights", [](nb::handle parameter) {
    const auto [array, scale] = weights_in(parameter).stored();
    return nb::make_tuple(to_numpy(array, false), scale);
  });
  module.def("zero_parameter", zero);
  module.def("shared_parameter", [](nb::handle type, nb::handle array) {
    const std::shared_ptr<Array> initial = from_numpy(array);
    if (initial->type.dtype != DType::float32) fail(Fault::type, "expected float32 weights");
    return Handle::make(Handle::checked_class(type),
                        std::make_shared<Weights>(initial->copy_shared_with_forks()));
  });
}

}  // namespace plait

// DyNet's `backward` and `update`. Gradients wait beside their parameters between the two. Each is
// one native call, so no signal handler sees half of it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <cmath>

#include "base/error.h"
#include "base/process.h"
#include "bindings/arrays.h"
#include "bindings/dynet/graphs.h"
#include "bindings/module/bind.h"
#include "graph/trace.h"
#include "values/update.h"

namespace plait {
namespace {

using namespace nb::literals;

// Guards every pending gradient, so that an update takes all of a backward pass or none of it.
std::mutex& pending_mutex() {
  struct Pending {
    std::mutex mutex;
  };
  return immortal<Pending>().mutex;
}

Weights& weights_in(nb::handle parameter) { return *Handle::of(parameter).parameter(); }

// Gives NotImplemented unless the loss is one number of a graph.
nb::object accumulate(nb::handle loss, bool full) try {
  const Handle::InGraph* place = Handle::of(loss).in_graph();
  if (!place || place->ref.type->size != 1) return nb::not_implemented();
  Graph& graph = *place->graph;
  const Graph::Use use(graph);
  GradientResult result = graph.backward({.seeds = {{graph.find(*place), nullptr}}});
  remember_loss(graph, *place, full);
  {
    const WithoutPython outside(graph.tape().work() >= work_worth_leaving);
    const std::lock_guard lock(pending_mutex());
    for (auto& [source, rows, values, sum_squares] : result.parameters) {
      Weights& weights = *graph.tape().sources()[source].weights;
      weights.pending.add({std::move(rows), std::move(values), sum_squares});
    }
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
      GradientSum& pending = weights_in(parameter).pending;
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
  weights_in(parameter).pending.add(std::move(term));
}

// One call of a trainer's `update`.
class TrainerStep {
 public:
  // Takes the pending gradients, or else the `given` ones: a dict of entries by parameter.
  TrainerStep(nb::tuple parameters, nb::tuple tables, nb::handle given) {
    members_.reserve(parameters.size() + tables.size());
    for (const nb::tuple& group : {parameters, tables}) {
      for (nb::handle parameter : group) {
        members_.push_back({parameter, &Handle::of(parameter).parameter(), group.is(tables)});
        if (given.is_none()) continue;
        const nb::object entry = given.attr("get")(parameter);
        if (!entry.is_none()) members_.back().gradient.add(gradient_term(entry));
      }
    }
    if (!given.is_none()) return;
    const std::lock_guard lock(pending_mutex());
    for (Member& member : members_) std::swap(member.gradient, (*member.weights)->pending);
  }

  // After a failure, so that the next update can still take this step.
  void give_back() {
    const std::lock_guard lock(pending_mutex());
    for (Member& member : members_) {
      if (!member.gradient.empty()) (*member.weights)->pending.add(member.gradient.total());
    }
  }

  // The norm of all the gradients, and the parameter that has the largest part in it.
  std::pair<double, nb::handle> norm() {
    double squares = 0, most = -1;
    nb::handle largest;
    for (Member& member : members_) {
      if (member.gradient.empty() || !(*member.weights)->updated) continue;
      const double own = member.gradient.total().sum_squares;
      if (own > most || std::isnan(own)) most = own, largest = member.parameter;
      squares += own;
    }
    return {std::sqrt(squares), largest};
  }

  // A rule with state moves a parameter even without a gradient. Unless updates are `sparse`, it
  // also moves the rows of a table that were not looked up.
  std::vector<ParameterUpdate> updates(size_t state_count, const Coefficients& coefficients,
                                       bool sparse, nb::dict states, PyTypeObject* tensor_class) {
    std::vector<ParameterUpdate> all;
    all.reserve(members_.size());
    for (Member& member : members_) {
      const Weights& weights = **member.weights;
      const bool moves_whole = state_count > 0 && !(member.is_table && sparse);
      if (!weights.updated || (member.gradient.empty() && !moves_whole)) continue;
      GradientTerm gradient = member.gradient.empty() ? GradientTerm{} : member.gradient.total();
      if (gradient.rows && moves_whole) {
        const auto zeros = Array::zeros(weights.type, gradient.values->device);
        gradient = add_terms(std::array{GradientTerm{nullptr, zeros}, gradient});
      }
      // The two holders are the member and the copy here.
      const bool unshared = gradient.values.use_count() == 2;
      all.push_back({.weights = *member.weights,
                     .rows = std::move(gradient.rows),
                     .gradient = std::move(gradient.values),
                     .coefficients = coefficients,
                     .gradient_is_spare = unshared});
      if (state_count == 0) continue;
      nb::object state = states.get(member.parameter, nb::none());
      if (state.is_none()) {
        nb::list zeros;
        while (zeros.size() < state_count) {
          zeros.append(Handle::make(tensor_class, Array::zeros(weights.type, weights.device())));
        }
        states[member.parameter] = state = zeros;
      }
      for (nb::handle array : state) all.back().state.push_back(Handle::of(array).constant());
    }
    return all;
  }

  std::vector<Weights*> unfrozen_weights() const {
    std::vector<Weights*> all;
    for (const Member& member : members_) {
      if ((*member.weights)->updated) all.push_back(member.weights->get());
    }
    return all;
  }

 private:
  struct Member {
    nb::handle parameter;
    const std::shared_ptr<Weights>* weights;
    bool is_table;
    GradientSum gradient;
  };

  SmallVector<Member> members_;
};

// The names of the attributes that a step reads or counts in.
struct Names {
  static nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

  nb::handle steps = interned("steps"), states = interned("states");
  nb::handle updates = interned("_updates"), clips = interned("_clips");
};

void count(nb::handle owner, nb::handle name) {
  const nb::object attributes = checked(PyObject_GenericGetDict(owner.ptr(), nullptr));
  attributes[name] = nb::int_(nb::cast<uint64_t>(attributes[name]) + 1);
}

// Gives None, or else a parameter whose gradient is not finite. Then no weight has changed, and the
// gradients have been dropped.
nb::object update(const Frontend& frontend, nb::handle tensor_class, nb::handle trainer,
                  nb::handle stepper, std::string_view rule, Coefficients coefficients, float rate,
                  float scale, nb::list parameters, nb::list tables, std::optional<double> max_norm,
                  bool sparse, double decay, nb::handle given) try {
  static const Names names;
  release_weights(frontend);
  const size_t state_count = update_rules[find_update_rule(rule)].states;
  // DyNet's momentum holds a velocity that the rate has already scaled.
  (rule == "momentum" ? coefficients.gain : coefficients.rate) = rate;
  coefficients.scale = scale;
  // Copies, since another thread could change the lists.
  const nb::tuple held_parameters(parameters), held_tables(tables);
  TrainerStep step(held_parameters, held_tables, given);
  bool clipped = false;
  const Timed timed("update");
  try {
    const auto [unscaled, largest] = step.norm();
    const double norm = unscaled * std::abs(coefficients.scale);
    clipped = max_norm && norm > *max_norm;
    const double shrink = clipped ? *max_norm / norm : 1;
    if (!(norm * shrink < std::numeric_limits<float>::max())) return nb::borrow(largest);
    coefficients.scale = float(coefficients.scale * shrink);
    std::vector<ParameterUpdate> updates = step.updates(
        state_count, coefficients, sparse, nb::cast<nb::dict>(nb::getattr(stepper, names.states)),
        Handle::checked_class(tensor_class));
    size_t elements = 0;
    for (const ParameterUpdate& each : updates) {
      elements += each.rows ? each.gradient->type.size : each.weights->type.size;
    }
    const WithoutPython outside(elements * Update::work_per_element >= work_worth_leaving);
    apply_updates(rule, updates, false);
  } catch (...) {
    if (given.is_none()) step.give_back();
    throw;
  }
  count(stepper, names.steps);
  count(trainer, names.updates);
  if (clipped) count(trainer, names.clips);
  if (decay > 0) scale_weights(step.unfrozen_weights(), 1 - decay);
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
  module.def("is_updated", [](nb::handle of) { return weights_in(of).updated.load(); });
  module.def("set_updated", [](nb::handle of, bool value) { weights_in(of).updated = value; });
  module.def("scale_weights", [](const Frontend& frontend, nb::handle parameter, double factor) {
    release_weights(frontend);
    scale_weights({&weights_in(parameter)}, factor);
  });
  module.def("stored_weights", [](nb::handle parameter) {
    const auto [array, scale] = weights_in(parameter).stored();
    return nb::make_tuple(to_numpy(array, false), scale);
  });
  module.def("assign_row", [](nb::handle parameter, int64_t row, nb::handle values) {
    assign_row(weights_in(parameter), row, *Handle::of(values).constant());
  });
  module.def("shared_parameter", [](nb::handle type, nb::handle array) {
    const std::shared_ptr<Array> initial = from_numpy(array);
    if (initial->type.dtype != DType::float32) fail(Fault::type, "expected float32 weights");
    return Handle::make(Handle::checked_class(type),
                        std::make_shared<Weights>(initial->copy_shared_with_forks()));
  });
}

}  // namespace plait

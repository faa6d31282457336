#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "bindings/arrays.h"
#include "bindings/handle.h"
#include "bindings/module/bind.h"
#include "bindings/optimizer_step.h"

namespace plait {
namespace {

using namespace nb::literals;

std::shared_ptr<Array> constant_or_null(nb::handle object) {
  if (object.is_none()) return nullptr;
  return Handle::of(object).constant();
}

std::vector<std::shared_ptr<Weights>> weights_of(const std::vector<nb::object>& parameters) {
  std::vector<std::shared_ptr<Weights>> weights;
  for (nb::handle parameter : parameters) weights.push_back(Handle::of(parameter).parameter());
  return weights;
}

void start_step(OptimizerStep* step, nb::iterable parameters, nb::dict entries, double scale,
                std::optional<double> max_norm) {
  OptimizerStep made(scale, max_norm);
  for (nb::handle parameter : parameters) made.add(parameter, gradient_term(entries[parameter]));
  new (step) OptimizerStep(std::move(made));
}

void take_step(OptimizerStep& step, nb::handle tensor_class, nb::handle stepper,
               const std::vector<Coefficients>& coefficients) try {
  step.take(tensor_class, stepper, coefficients);
} catch (const Error& error) {
  throw error.in("step");
}

void assign(const std::vector<nb::object>& parameters, const std::vector<nb::object>& arrays) try {
  const auto weights = weights_of(parameters);
  std::vector<std::shared_ptr<Array>> values;
  for (const nb::object& array : arrays) values.push_back(from_numpy(array));
  WithoutPython outside;
  assign_weights(weights, values);
} catch (const Error& error) {
  throw error.in("assign");
}

// As `assign`, but the parameters take over the storage of constants that nothing else will use.
void adopt(const std::vector<nb::object>& parameters, const std::vector<nb::object>& constants) {
  const auto weights = weights_of(parameters);
  std::vector<std::shared_ptr<Array>> values;
  for (nb::handle constant : constants) values.push_back(Handle::of(constant).constant());
  WithoutPython outside;
  assign_weights(weights, values);
}

// A float32 constant, and a writable array over its elements with which to fill it.
nb::tuple empty(nb::handle tensor_class, const std::vector<int64_t>& lengths) {
  const auto array = std::make_shared<Array>(Type(Shape(lengths)));
  return nb::make_tuple(Handle::make(Handle::checked_class(tensor_class), array),
                        to_numpy(array, true));
}

nb::list read_together(const std::vector<nb::object>& parameters) {
  const auto weights = weights_of(parameters);
  std::vector<std::shared_ptr<Array>> arrays;
  {
    WithoutPython outside;
    arrays = Weights::together(weights);
  }
  nb::list exported;
  for (const auto& array : arrays) exported.append(to_numpy(array, false));
  return exported;
}

// For each parameter, how often it has changed and whether it has been used, since the last call.
nb::list take_activity(const std::vector<nb::object>& parameters) {
  nb::list activity;
  for (const auto& weights : weights_of(parameters)) {
    activity.append(nb::make_tuple(weights->changes.exchange(0), weights->used.exchange(false)));
  }
  return activity;
}

double sum_squares(nb::handle constant) {
  const Array& array = *Handle::of(constant).constant();
  if (array.type.dtype != DType::float32) fail(Fault::type, "expected float32");
  return array.sum_squares();
}

// What Python knows as a GradientSum. Any thread may read it, and so add its terms up.
struct EntrySum {
  nb::object tensor_class;
  GradientSum sum;
};

GradientSum terms_of(nb::handle entry) {
  GradientSum sum;
  if (!nb::isinstance<EntrySum>(entry)) return sum.add(gradient_term(entry)), sum;
  const nb::ft_object_guard guard(entry);
  return nb::cast<EntrySum&>(entry).sum;
}

// Takes pairs of an entry and a factor.
void add_entries(EntrySum* made, nb::object tensor_class, const std::vector<nb::tuple>& scaled) {
  if (scaled.empty()) fail(Fault::value, "expected at least one gradient");
  GradientSum sum;
  for (const nb::tuple& pair : scaled) {
    const GradientSum terms = terms_of(pair[0]);
    const auto factor = nb::cast<double>(pair[1]);
    const bool is_work = !sum.empty() || factor != 1;
    const WithoutPython outside(is_work && terms.bytes() >= work_worth_leaving);
    sum.add(terms, factor);
  }
  new (made) EntrySum{std::move(tensor_class), std::move(sum)};
}

GradientTerm total_of(nb::handle entry) {
  GradientSum sum = terms_of(entry);
  {
    const WithoutPython outside(sum.bytes() >= work_worth_leaving);
    sum.total();
  }
  const nb::ft_object_guard guard(entry);
  return (nb::cast<EntrySum&>(entry).sum = sum).total();
}

template <std::shared_ptr<Array> GradientTerm::* field>
nb::object field_of(nb::handle entry) {
  PyTypeObject* type = Handle::checked_class(nb::cast<EntrySum&>(entry).tensor_class);
  const std::shared_ptr<Array> array = total_of(entry).*field;
  return array ? Handle::make(type, array) : nb::none();
}

}  // namespace

GradientTerm gradient_term(nb::handle entry) {
  if (nb::isinstance<EntrySum>(entry)) return total_of(entry);
  GradientTerm term{constant_or_null(entry.attr("rows")),
                    Handle::of(entry.attr("values")).constant(),
                    nb::cast<double>(entry.attr("sum_squares"))};
  if ((term.rows && term.rows->type.dtype != DType::int64) ||
      term.values->type.dtype != DType::float32) {
    fail(Fault::type, "expected int64 rows with a float32 gradient");
  }
  return term;
}

void bind_weights(nb::module_& module) {
  nb::class_<Coefficients>(module, "Coefficients")
      .def(nb::init<>())
      .def_rw("scale", &Coefficients::scale)
      .def_rw("l2", &Coefficients::l2)
      .def_rw("keep", &Coefficients::keep)
      .def_rw("rate", &Coefficients::rate)
      .def_rw("gain", &Coefficients::gain)
      .def_rw("beta1", &Coefficients::beta1)
      .def_rw("beta2", &Coefficients::beta2)
      .def_rw("eps_inside", &Coefficients::eps_inside)
      .def_rw("eps_outside", &Coefficients::eps_outside);
  nb::class_<OptimizerStep>(module, "OptimizerStep")
      .def("__init__", start_step, "parameters"_a, "entries"_a, "scale"_a, "max_norm"_a.none())
      .def("not_finite", &OptimizerStep::not_finite)
      .def("take", take_step);
  nb::class_<EntrySum>(module, "GradientSum")
      .def("__init__", add_entries)
      .def_prop_ro("rows", field_of<&GradientTerm::rows>)
      .def_prop_ro("values", field_of<&GradientTerm::values>)
      .def_prop_ro("sum_squares", [](nb::handle entry) { return total_of(entry).sum_squares; });
  module.def("steps_taken", steps_taken);
  module.def("last_own_step", last_own_step);
  module.def("changed_after", [](nb::handle parameter, uint64_t steps) {
    return Handle::of(parameter).parameter()->changed_after(steps);
  });
  module.def("assign", assign);
  module.def("adopt", adopt);
  module.def("empty", empty);
  module.def("increment", [](nb::dict counts, nb::iterable keys) {
    for (nb::handle key : keys) increment(counts, key);
  });
  module.def("requires_grad", [](nb::handle parameter) {
    return Handle::of(parameter).parameter()->requires_grad.load();
  });
  module.def("set_requires_grad", [](nb::handle parameter, bool value) {
    Weights& weights = *Handle::of(parameter).parameter();
    weights.requires_grad = value && weights.type.storage == Storage::plain;
  });
  module.def("read_together", read_together);
  module.def("take_activity", take_activity);
  module.def("sum_squares", sum_squares);
  bind_narrow_weights(module);
}

}  // namespace plait

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "backend/int8_matrix.h"
#include "base/error.h"
#include "bindings/arrays.h"
#include "bindings/handle.h"
#include "bindings/module/bind.h"
#include "graph/trace.h"
#include "values/update.h"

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

void update(const std::string& rule, const std::vector<Coefficients>& coefficients,
            const std::vector<nb::tuple>& entries, bool hogwild) try {
  std::vector<ParameterUpdate> updates;
  size_t elements = 0;
  for (const nb::tuple& entry : entries) {
    if (entry.size() != 4) fail(Fault::value, "expected (parameter, rows, gradient, state)");
    ParameterUpdate& next = updates.emplace_back(
        ParameterUpdate{Handle::of(entry[0]).parameter(), constant_or_null(entry[1]),
                        constant_or_null(entry[2]), coefficients.at(updates.size())});
    for (nb::handle state : entry[3]) {
      // State follows its parameter, which may have been moved, or loaded beside it on the host.
      Handle& handle = Handle::of(state);
      next.state.push_back(on_device(handle.constant(), next.weights->device()));
      if (next.state.back() != handle.constant()) handle.target = next.state.back();
    }
    elements += next.weights->type.size;
  }
  WithoutPython outside(elements * Update::work_per_element >= work_worth_leaving);
  const Timed timed("update");
  apply_updates(rule, updates, hogwild);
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

// Adds one to the count of each key. Being native, it cannot be interrupted by a signal handler.
void increment(nb::dict counts, nb::iterable keys) {
  for (nb::handle key : keys) {
    const nb::handle count = PyDict_GetItem(counts.ptr(), key.ptr());
    counts[key] = (count ? nb::cast<uint64_t>(count) : 0) + 1;
  }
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

// Takes pairs of an entry and a factor, and gives the fields of their sum's entry.
nb::tuple add_gradients(nb::handle tensor_class, const std::vector<nb::tuple>& scaled_entries) {
  PyTypeObject* type = Handle::checked_class(tensor_class);
  if (scaled_entries.empty()) fail(Fault::value, "expected at least one gradient");
  std::vector<GradientTerm> terms;
  size_t elements = 0;
  for (const nb::tuple& pair : scaled_entries) {
    GradientTerm& term = terms.emplace_back(gradient_term(pair[0]));
    if (const auto factor = nb::cast<double>(pair[1]); factor != 1) {
      term.values = term.values->times(factor);
    }
    elements += term.values->type.size;
  }
  GradientTerm sum;
  {
    WithoutPython outside(4 * elements >= work_worth_leaving);
    sum = add_terms(terms);
  }
  return nb::make_tuple(sum.rows ? Handle::make(type, sum.rows) : nb::none(),
                        Handle::make(type, sum.values), sum.sum_squares);
}

template <class T, size_t rank>
using Dense = nb::ndarray<T, nb::ndim<rank>, nb::c_contig, nb::device::cpu>;

std::shared_ptr<Array> int8_array(const Dense<const int8_t, 2>& codes,
                                  const Dense<const float, 1>& row_scales,
                                  const Dense<const float, 1>& column_scales) {
  const size_t rows = codes.shape(0), columns = codes.shape(1);
  // Products read a matrix of one column as a row, which this layout does not allow.
  if (rows < 2 || columns < 2 || row_scales.size() != rows || column_scales.size() != columns) {
    fail(Fault::value, "expected a matrix of codes, with a scale for each row and each column");
  }
  const auto array = std::make_shared<Array>(
      Type({int64_t(rows), int64_t(columns)}, DType::float32, Storage::int8));
  WithoutPython outside;
  Int8Matrix(array->data(), rows, columns)
      .fill(codes.data(), row_scales.data(), column_scales.data());
  return array;
}

// With `as_parameter` false, it gives a constant that is only fit for `adopt`.
nb::object from_int8(nb::handle tensor_class, Dense<const int8_t, 2> codes,
                     Dense<const float, 1> row_scales, Dense<const float, 1> column_scales,
                     bool as_parameter) {
  PyTypeObject* type = Handle::checked_class(tensor_class);
  std::shared_ptr<Array> array = int8_array(codes, row_scales, column_scales);
  if (!as_parameter) return Handle::make(type, std::move(array));
  const auto weights = std::make_shared<Weights>(std::move(array));
  weights->requires_grad = false;
  return Handle::make(type, weights);
}

void read_int8(nb::handle parameter, Dense<int8_t, 2> codes, Dense<float, 1> row_scales,
               Dense<float, 1> column_scales) {
  const std::shared_ptr<Array> array = Handle::of(parameter).parameter()->current();
  const size_t rows = codes.shape(0), columns = codes.shape(1);
  if (array->type != Type({int64_t(rows), int64_t(columns)}, DType::float32, Storage::int8) ||
      row_scales.size() != rows || column_scales.size() != columns) {
    fail(Fault::value, "expected int8 weights, and room for their codes and scales");
  }
  const Int8Matrix matrix(array->device.read(array->data(), array->type.bytes()), rows, columns);
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < columns; ++column) {
      codes(row, column) = matrix.code(row, column);
    }
  }
  std::copy_n(matrix.row_scales, rows, row_scales.data());
  std::copy_n(matrix.column_scales, columns, column_scales.data());
}

}  // namespace

GradientTerm gradient_term(nb::handle entry) {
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
  module.def("update", update, "rule"_a, "coefficients"_a, "entries"_a, "hogwild"_a);
  module.def("steps_taken", steps_taken);
  module.def("last_own_step", last_own_step);
  module.def("changed_after", [](nb::handle parameter, uint64_t steps) {
    return Handle::of(parameter).parameter()->changed_after(steps);
  });
  module.def("assign", assign);
  module.def("adopt", adopt);
  module.def("empty", empty);
  module.def("increment", increment, "counts"_a.lock(), "keys"_a);
  module.def("requires_grad", [](nb::handle parameter) {
    return Handle::of(parameter).parameter()->requires_grad.load();
  });
  module.def("set_requires_grad", [](nb::handle parameter, bool value) {
    Weights& weights = *Handle::of(parameter).parameter();
    weights.requires_grad = value && weights.type.storage == Storage::plain;
  });
  module.def("from_int8", from_int8);
  module.def("read_int8", read_int8);
  module.def("read_together", read_together);
  module.def("take_activity", take_activity);
  module.def("add_gradients", add_gradients);
  module.def("sum_squares", sum_squares);
}

}  // namespace plait

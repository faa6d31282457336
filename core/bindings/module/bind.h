#pragma once

#include "backend/device.h"
#include "base/error.h"
#include "bindings/interpreter.h"
#include "values/gradient_sum.h"

namespace plait {

inline Device& device_numbered(size_t number) {
  if (Device* device = find_device(number)) return *device;
  fail(Fault::value, "expected an open device's number, got ", number);
}

// From Python's `Entry`: rows or None, values, and their sum of squares.
GradientTerm gradient_term(nb::handle entry);

// Each adds one file's names to the module. `_core.pyi` describes them.
void bind_memory(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_containers(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_dynet_graphs(nb::module_& module);
void bind_dynet_inputs(nb::module_& module);
void bind_dynet_trainer(nb::module_& module);
void bind_dynet_values(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_trace(nb::module_& module);
void bind_narrow_weights(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_tables(nb::module_& module);

}  // namespace plait

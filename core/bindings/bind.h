#pragma once

#include "bindings/interpreter.h"

namespace plait {

// Each adds one file's names to the module. `_core.pyi` describes them.
void bind_memory(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_trace(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_tables(nb::module_& module);

}  // namespace plait

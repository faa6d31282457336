#pragma once

#include "bindings/recording.h"

namespace plait {

// Stands in for a Python function that mostly passes its arguments on to one operation, and
// spares that call a Python frame. Every other call, and every error, is the function's own.
struct Shortcut {
  Operation operation;
  nb::object function;
  size_t arity = 0;
  // If so, the one argument is a list of operands: of any length, or in this order.
  bool takes_list = false;
  std::vector<size_t> order;
};

nb::object make_shortcut(Shortcut shortcut);
void bind_shortcut(nb::module_& module);

}  // namespace plait

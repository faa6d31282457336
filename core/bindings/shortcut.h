#pragma once

#include "bindings/recording.h"

namespace plait {

// Stands in for a Python function that mostly passes its arguments on to one operation, and
// spares that call a Python frame. Every other call, and every error, is the function's own.
struct Shortcut {
  static constexpr size_t most_picks = 4;

  Operation operation;
  nb::object function;
  // If given, it takes the operation's place, and declines a call by giving NotImplemented.
  nb::object native;
  size_t arity = 0;
  bool takes_list = false;  // The one argument is a list, whose items count as the arguments.
  bool one_batch = false;   // It is tried only if they agree in rank and in their first axis.
  // Each operand is the argument at a position, or else an attribute of the first argument, which
  // is left out if it is None. With no picks, the operands are the arguments.
  struct Pick {
    size_t position;
    nb::object attribute;
  };
  std::vector<Pick> picks;
  // If given, it is tried only if the first argument is of just this class.
  nb::object first_class;
};

nb::object make_shortcut(Shortcut shortcut);
void bind_shortcut(nb::module_& module);

}  // namespace plait

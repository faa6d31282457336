// The native half of `plait.compile`: finding a call's trace, and recording it. Tracing is
// Python's.
#pragma once

#include "bindings/interpreter.h"

namespace plait {

// Counts a read by the calling thread. If it is tracing and the value `may_change`, this throws,
// since that value would be frozen into the trace.
void before_read(bool may_change);

void bind_compiled(nb::module_& module);

}  // namespace plait

// The native half of `plait.compile`: finding a call's trace, and recording it. Tracing is
// Python's.
#pragma once

#include "bindings/interpreter.h"

namespace plait {

// Throws if the calling thread is tracing, when a value that is read would be frozen into the
// trace.
void before_read();

void bind_compiled(nb::module_& module);

}  // namespace plait

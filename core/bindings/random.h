// The keys of random draws. Every graph and every example makes a stream, so this is native.
#pragma once

#include "bindings/interpreter.h"

namespace plait {

// The key of the next draw: from the stream of the example that this thread is running, if any, and
// otherwise from `stream`.
int64_t draw_key(nb::handle stream);
// The same, with a graph's own stream.
int64_t draw_key_in(nb::handle graph);
// Gives a reused graph the draws that the next new one would have.
void restart_stream(nb::handle graph, nb::handle parent_stream);
// Tells apart the examples that a thread runs. Outside of them it is 0.
uint64_t example_key();
// Whether this context is an example's, even on a thread that has only inherited it.
bool in_example();

void bind_random(nb::module_& module);

}  // namespace plait

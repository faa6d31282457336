#pragma once

#include "bindings/recording.h"

namespace plait {

// For `Expression.gradient`. It needs a Use.
void remember_loss(Graph& graph, const Handle::InGraph& place, bool full);

// Call it before weights change, so that only later expressions see the new ones.
void release_weights(const Frontend& frontend);

}  // namespace plait

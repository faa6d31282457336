#pragma once

#include "bindings/recording.h"

namespace plait {

// For `Expression.gradient`. It needs a Use. It gives the nodes up to the loss that no earlier
// loss since the last update has come after, or none in a `plait.Graph`.
NodeRange remember_loss(Graph& graph, const Handle::InGraph& place, bool full);

// Call it before weights change. As in DyNet, the graph keeps the parameters that it has read, and
// gets the new values of the others, and of the rows that it looks up from now on. A `plait.Graph`
// outlasts `renew_cg`, so there all later expressions get the new values.
void release_weights(const Frontend& frontend);

}  // namespace plait

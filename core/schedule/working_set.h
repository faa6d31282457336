#pragma once

#include "schedule/scheduler.h"

namespace plait {

// Where to cut `nodes` into runs that are scheduled one after another, because in the batches of
// `schedule` their values would leave the cache before they were used. Gives the end of each run,
// or nothing if the schedule is best run as it is.
std::vector<NodeId> cuts_for_cache(const Tape& tape, const NodeList& nodes,
                                   const Schedule& schedule);

}  // namespace plait

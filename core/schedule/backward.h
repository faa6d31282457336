#pragma once

#include "schedule/gradient_store.h"
#include "schedule/scheduler.h"

namespace plait {

// Runs the schedule in reverse from `loss`, whose value is ready. The tape is left as it was.
std::vector<Gradient> run_backward(Tape& tape, const Schedule& schedule, Ref loss,
                                   std::shared_ptr<Pool> pool);

}  // namespace plait

#pragma once

#include "schedule/gradient_store.h"
#include "schedule/scheduler.h"

namespace plait {

// Both run the schedule in reverse from `loss`, whose value is ready, and leave the tape as it was.
std::vector<Gradient> parameter_gradients(Tape& tape, const Schedule& schedule, Ref loss,
                                          std::shared_ptr<Pool> pool);
std::shared_ptr<Array> tensor_gradient(Tape& tape, const Schedule& schedule, Ref loss, Ref target,
                                       std::shared_ptr<Pool> pool);

}  // namespace plait

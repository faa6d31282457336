#pragma once

#include "backend/device.h"
#include "graph/primitive.h"

namespace plait {

// Runs cells on any device. One that lacks the kernel saves nothing, and so needs the gates again
// for backward. The old cells must be whole, and the destinations are overwritten.
void run_lstm_cells(Device& device, const LstmCells& command);

// Adds what flows from each new state to the gradient of the new cell. It needs the gates.
void complete_lstm_cells(Device& device, const LstmCells& command);

std::shared_ptr<const Primitive> lstm_steps_primitive();

}  // namespace plait

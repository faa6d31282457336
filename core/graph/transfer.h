#pragma once

#include "graph/primitive.h"

namespace plait {

// The primitive that copies a tensor to the device whose number is its attribute.
const std::shared_ptr<const Primitive>& transfer_primitive();

}  // namespace plait

#pragma once

#include <cstddef>

namespace plait {

// How many whole cores the process's control groups let it keep busy: at least 1, and SIZE_MAX if
// they set no quota. A container's quota is often far below the number of cores that it can see.
size_t cores_in_quota();

}  // namespace plait

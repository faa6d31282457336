// The way into the CUDA back end. Nothing of NVIDIA's is loaded before one of these is called.
#pragma once

#include <string>

#include "backend/device.h"

namespace plait::cuda {

// Both throw an error that names the cause and the fix, if there is no driver or no such card.
size_t gpu_count();
// `folders` may hold NVIDIA's libraries.
Device& open_gpu(size_t ordinal, const std::vector<std::string>& folders);

}  // namespace plait::cuda

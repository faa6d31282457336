#pragma once

#include <string>
#include <vector>

namespace plait {

// The instruction sets that this processor can run, best first.
std::vector<std::string> instruction_sets();

}  // namespace plait

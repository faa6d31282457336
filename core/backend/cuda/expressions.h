#pragma once

#include "backend/commands.h"
#include "backend/cuda/context.h"
#include "backend/cuda/kernels/tables.h"

namespace plait::cuda {

// The part of a Map's expression that its wanted outputs need.
struct MapCode {
  explicit MapCode(const Map& command);

  std::vector<MapStep> steps;
  std::vector<unsigned char> output_registers;
};

// Kernels that NVRTC has made for single expressions. Dynamic graphs fuse many expressions that
// never come again, so each is interpreted until it has done enough work to pay for compiling.
class CompiledExpressions {
 public:
  // Null while the expression is to be interpreted.
  Kernel find(const Context& context, const Map& command, const MapCode& code, size_t blocks);

 private:
  struct Entry {
    size_t work = 0;
    Kernel kernel = nullptr;
  };

  std::mutex mutex_;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace plait::cuda

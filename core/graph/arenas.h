#pragma once

#include <map>

#include "backend/device.h"
#include "memory/arena.h"

namespace plait {

// An arena for each device that a graph uses. The graph's own device takes from the given pool.
class Arenas {
 public:
  Arenas(Device& device, std::shared_ptr<Pool> pool) : device_(&device), own_(std::move(pool)) {}

  Arena& on(Device* device) { return device == device_ ? own_ : elsewhere(device); }
  Arena* if_own(const Device* device) { return device == device_ ? &own_ : nullptr; }
  void clear() {
    own_.clear();
    others_.clear();
  }

 private:
  [[gnu::noinline]] Arena& elsewhere(Device* device) {
    return others_.try_emplace(device, device->pool()).first->second;
  }

  Device* device_;
  Arena own_;
  std::map<Device*, Arena> others_;
};

}  // namespace plait

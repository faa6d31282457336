#include "backend/device.h"

#include <mutex>

#include "base/error.h"
#include "base/process.h"

namespace plait {
namespace {

std::atomic<Device*> devices[most_devices];
std::atomic<size_t> device_count{1};  // The host is the first.

}  // namespace

Device& open_device(std::string_view name,
                    const std::function<std::unique_ptr<Device>(size_t)>& make) {
  struct Opened {
    std::mutex mutex;
    std::vector<std::unique_ptr<Device>> devices;
  };
  Opened& opened = immortal<Opened>();
  const std::lock_guard lock(opened.mutex);
  for (const auto& device : opened.devices) {
    if (device->name == name) return *device;
  }
  if (device_count == most_devices)
    fail(Fault::state, "expected at most ", most_devices, " devices");
  Device& device = *opened.devices.emplace_back(make(device_count));
  devices[device.number] = &device;
  ++device_count;
  return device;
}

Device* find_device(size_t number) {
  return number == 0 ? &host() : number < most_devices ? devices[number].load() : nullptr;
}

Evaluation::~Evaluation() {
  --depth_;
  for (size_t number = 1; number < device_count; ++number) devices[number].load()->flush();
}

}  // namespace plait

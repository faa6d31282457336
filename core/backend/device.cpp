#include "backend/device.h"

#include <bit>

namespace plait {
namespace {

std::atomic<Device*> devices[most_devices];
std::atomic<uint64_t> opened{0};  // A bit for each number.

}  // namespace

void add_device(Device& device) {
  devices[device.number] = &device;
  opened |= uint64_t{1} << device.number;
}

Device* find_device(size_t number) {
  return number == 0 ? &host() : number < most_devices ? devices[number].load() : nullptr;
}

Evaluation::~Evaluation() {
  --depth_;
  for (uint64_t left = opened; left != 0; left &= left - 1) {
    devices[std::countr_zero(left)].load()->flush();
  }
}

}  // namespace plait

#include "base/cpu_quota.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

namespace plait {
namespace {

// Version 2 keeps both numbers in one file, and version 1 in two. No quota is "max" or -1.
size_t quota_of(const std::filesystem::path& group) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::max<size_t>(quota / period, 1) : SIZE_MAX;
}

}  // namespace

size_t cores_in_quota() {
  size_t cores = SIZE_MAX;
  std::ifstream memberships("/proc/self/cgroup");
  // Each line is "number:controllers:path", with no controllers in version 2.
  for (std::string number, controllers, path; std::getline(memberships, number, ':') &&
                                              std::getline(memberships, controllers, ':') &&
                                              std::getline(memberships, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    // A parent's quota binds too, and in a container only the top of the path may be there.
    std::filesystem::path group = controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    cores = std::min(cores, quota_of(group));
    for (const auto& name : std::filesystem::path(path).relative_path()) {
      cores = std::min(cores, quota_of(group /= name));
    }
  }
  return cores;
}

}  // namespace plait

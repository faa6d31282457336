#include "memory/system.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <map>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/process.h"

namespace plait {
namespace {

constexpr int read_write = PROT_READ | PROT_WRITE;

std::string reason(int code) { return std::generic_category().message(code); }

class HostMemory final : public SystemAllocator {
 public:
  std::byte* allocate(size_t bytes) override {
    void* address = mmap(nullptr, bytes, read_write, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) fail(Fault::memory, "the system refused: ", reason(errno));
#if defined(MADV_HUGEPAGE)
    madvise(address, bytes, MADV_HUGEPAGE);  // Kernels walk many rows at once: spare the TLB.
#endif
    return static_cast<std::byte*>(address);
  }

  void release(std::byte* address, size_t bytes) noexcept override { munmap(address, bytes); }
};

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  operator int() const { return number_; }

 private:
  int number_;
};

// The spilled chunks that still write through to their files.
struct SharedMappings {
  std::mutex mutex;
  std::map<std::byte*, std::pair<Descriptor, size_t>> files;
};

// Takes the disk space now: a write to a hole on a full disk would kill the process.
int reserve_disk(int file, size_t bytes) {
#if defined(__APPLE__)
  fstore_t space{F_ALLOCATEALL, F_PEOFPOSMODE, 0, off_t(bytes), 0};
  return fcntl(file, F_PREALLOCATE, &space) == -1 || ftruncate(file, bytes) == -1 ? errno : 0;
#else
  return posix_fallocate(file, 0, off_t(bytes));
#endif
}

class SpillFiles final : public SystemAllocator {
 public:
  explicit SpillFiles(std::string folder) : folder_(std::move(folder)) {}

  std::byte* allocate(size_t bytes) override {
    std::string path = folder_ + "/plait-spill-XXXXXX";
    Descriptor file(mkostemp(path.data(), O_CLOEXEC));
    if (file < 0) refuse(errno);
    unlink(path.c_str());
    if (const int code = reserve_disk(file, bytes)) refuse(code);
    void* mapped = mmap(nullptr, bytes, read_write, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) refuse(errno);
    auto* address = static_cast<std::byte*>(mapped);
    auto& shared = immortal<SharedMappings>();
    std::lock_guard lock(shared.mutex);
    shared.files.try_emplace(address, std::move(file), bytes);
    return address;
  }

  void release(std::byte* address, size_t bytes) noexcept override {
    auto& shared = immortal<SharedMappings>();
    std::lock_guard lock(shared.mutex);
    shared.files.erase(address);
    munmap(address, bytes);
  }

 private:
  [[noreturn]] void refuse(int code) const {
    fail(Fault::memory, "cannot spill to ", folder_, ": ", reason(code));
  }

  std::string folder_;
};

}  // namespace

std::shared_ptr<SystemAllocator> host_memory() { return std::make_shared<HostMemory>(); }

std::shared_ptr<SystemAllocator> spill_files(std::string folder) {
  return std::make_shared<SpillFiles>(std::move(folder));
}

void unshare_spill_files() {
  auto& shared = immortal<SharedMappings>();
  std::lock_guard lock(shared.mutex);
  for (const auto& [address, file] : shared.files) {
    mmap(address, file.second, read_write, MAP_PRIVATE | MAP_FIXED, file.first, 0);
  }
  shared.files.clear();
}

}  // namespace plait

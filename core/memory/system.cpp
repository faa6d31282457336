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
  explicit HostMemory(int sharing) : sharing_(sharing) {}

  std::byte* allocate(size_t bytes) override {
    void* address = mmap(nullptr, bytes, read_write, sharing_ | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) fail(Fault::memory, "the system refused: ", reason(errno));
#if defined(MADV_HUGEPAGE)
    madvise(address, bytes, MADV_HUGEPAGE);  // Kernels walk many rows at once: spare the TLB.
#endif
    return static_cast<std::byte*>(address);
  }

  void release(std::byte* address, size_t bytes) noexcept override { munmap(address, bytes); }

 private:
  int sharing_;
};

// A file with no name, from which chunks are cut one after another. It holds many of them,
// because a process may have only so many files open.
class SpillFile {
 public:
  explicit SpillFile(const std::string& folder) {
    std::string path = folder + "/plait-spill-XXXXXX";
    descriptor_ = mkostemp(path.data(), O_CLOEXEC);
    if (descriptor_ < 0) refuse(errno);
    unlink(path.c_str());
  }
  ~SpillFile() { close(descriptor_); }
  SpillFile(const SpillFile&) = delete;

  int descriptor() const { return descriptor_; }
  bool full() const { return size_ >= off_t{256} << 20; }

  // Takes the disk space now: a write to a hole on a full disk would kill the process.
  off_t extend(size_t bytes) {
    const off_t page = sysconf(_SC_PAGESIZE), length = (off_t(bytes) + page - 1) / page * page;
#if defined(__APPLE__)
    fstore_t space{F_ALLOCATEALL, F_PEOFPOSMODE, 0, length, 0};
    const bool failed = fcntl(descriptor_, F_PREALLOCATE, &space) == -1 ||
                        ftruncate(descriptor_, size_ + length) == -1;
    const int code = failed ? errno : 0;
#else
    int code;
    do code = posix_fallocate(descriptor_, size_, length);
    while (code == EINTR);
#endif
    if (code == 0) return std::exchange(size_, size_ + length);
    discard(size_, length);
    refuse(code);
  }

  // Where the file system cannot do this, the space comes back with the whole file.
  void discard([[maybe_unused]] off_t offset, [[maybe_unused]] size_t bytes) noexcept {
#if defined(FALLOC_FL_PUNCH_HOLE)
    fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, off_t(bytes));
#endif
  }

  [[noreturn]] static void refuse(int code) { fail(Fault::memory, reason(code)); }

 private:
  int descriptor_;
  off_t size_ = 0;
};

// The spilled chunks that still write through to their files.
struct SharedMappings {
  struct Mapping {
    std::shared_ptr<SpillFile> file;
    off_t offset;
    size_t bytes;
  };

  std::mutex mutex;
  std::map<std::byte*, Mapping> by_address;
};

class SpillFiles final : public SystemAllocator {
 public:
  explicit SpillFiles(std::string folder) : folder_(std::move(folder)) {}

  std::byte* allocate(size_t bytes) override try {
    auto& shared = immortal<SharedMappings>();
    std::lock_guard lock(shared.mutex);
    std::shared_ptr<SpillFile> file = newest_.lock();
    if (!file || file->full()) newest_ = file = std::make_shared<SpillFile>(folder_);
    const off_t offset = file->extend(bytes);
    void* mapped = mmap(nullptr, bytes, read_write, MAP_SHARED, file->descriptor(), offset);
    if (mapped == MAP_FAILED) {
      const int code = errno;
      file->discard(offset, bytes);
      SpillFile::refuse(code);
    }
    auto* address = static_cast<std::byte*>(mapped);
    shared.by_address[address] = {file, offset, bytes};
    return address;
  } catch (const Error& error) {
    fail(Fault::memory, "cannot spill to ", folder_, ": ", error.what());
  }

  void release(std::byte* address, size_t bytes) noexcept override {
    auto& shared = immortal<SharedMappings>();
    std::lock_guard lock(shared.mutex);
    munmap(address, bytes);
    if (const auto found = shared.by_address.extract(address)) {
      found.mapped().file->discard(found.mapped().offset, bytes);
    }
  }

 private:
  std::string folder_;
  std::weak_ptr<SpillFile> newest_;  // Its chunks own it, so after a fork nobody writes to it.
};

}  // namespace

std::shared_ptr<SystemAllocator> host_memory() { return std::make_shared<HostMemory>(MAP_PRIVATE); }

std::shared_ptr<SystemAllocator> shared_memory() {
  return std::make_shared<HostMemory>(MAP_SHARED);
}

std::shared_ptr<SystemAllocator> spill_files(std::string folder) {
  return std::make_shared<SpillFiles>(std::move(folder));
}

void unshare_spill_files() {
  auto& shared = immortal<SharedMappings>();
  std::lock_guard lock(shared.mutex);
  for (const auto& [address, mapping] : shared.by_address) {
    mmap(address, mapping.bytes, read_write, MAP_PRIVATE | MAP_FIXED, mapping.file->descriptor(),
         mapping.offset);
  }
  shared.by_address.clear();
}

}  // namespace plait

#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace plait {

// Where a pool's chunks come from. The pool never touches the bytes, so they may be a device's.
class SystemAllocator {
 public:
  virtual ~SystemAllocator() = default;

  // Page-aligned bytes. Throws an Error of Fault::memory that gives the reason if there are none.
  virtual std::byte* allocate(size_t bytes) = 0;
  virtual void release(std::byte* address, size_t bytes) noexcept = 0;

  // The number of the Device whose memory this is.
  virtual size_t device_number() const { return 0; }
  // The calling thread is about to free a block, which any other thread may then be given.
  virtual void before_reuse() noexcept {}
};

std::shared_ptr<SystemAllocator> host_memory();
// Memory that a process and its forks all read and write.
std::shared_ptr<SystemAllocator> shared_memory();

// Memory mapped from nameless files in `folder`, which the system can write out under pressure.
std::shared_ptr<SystemAllocator> spill_files(std::string folder);

// Before a fork: turns every spilled chunk copy-on-write, or parent and child would share it.
void unshare_spill_files();

}  // namespace plait

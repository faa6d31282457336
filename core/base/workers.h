#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

namespace plait {

// The most threads that kernels may keep busy, the user's own included. Zero means one for each
// core that the calling thread's affinity and the CPU quota allow, which is also the upper bound.
void set_thread_limit(size_t limit);
size_t thread_limit();

// Makes other threads' kernels leave this thread's core alone, for a scope and a while after it.
// The scope's kernels count the free cores once, and not each for itself. Its time tells the
// thread's SharingTrials whether other cores help.
class CoreClaim {
 public:
  // `work` is about all that the scope will do, in multiply-adds.
  explicit CoreClaim(size_t work);
  ~CoreClaim();
  CoreClaim(const CoreClaim&) = delete;

 private:
  size_t work_;
  std::optional<std::chrono::steady_clock::time_point> start_;
};

// How many threads, the caller included, should share `work` (counted in multiply-adds) now.
size_t threads_for(size_t work);

// With much work, several tasks for each thread let a free one take over from a slow one.
inline size_t tasks_for(size_t work, size_t threads) {
  return work >> 25 >= threads ? 4 * threads : threads;
}

// Runs task(0) ... task(count - 1), on up to `threads` threads. A task must not throw.
void run_tasks(size_t count, size_t threads, const std::function<void(size_t)>& task);

// Names some background work, and all that was started before it. Zero names none.
using Ticket = uint64_t;

// As `run_tasks`, but in the background: workers take these tasks whenever they have no others, and
// only once all earlier background tasks have ended.
Ticket start_tasks(size_t count, size_t threads, std::function<void(size_t)> task);
bool has_ended(Ticket ticket);
// The caller takes tasks too, and so never depends on a worker.
void finish_tasks(Ticket ticket);
// Before a fork, whose child would inherit them half done.
void finish_all_tasks();

// Calls body(begin, end) on parts that cover [0, count), in parallel where `work` pays for that.
template <class Body>
void share_range(size_t count, size_t work, Body body) {
  const size_t threads = count > 1 ? threads_for(work) : 1;
  if (threads == 1) return body(size_t{0}, count);
  const size_t parts = std::min(count, tasks_for(work, threads));
  run_tasks(parts, threads,
            [&](size_t part) { body(count * part / parts, count * (part + 1) / parts); });
}

// In the child of a fork, where the workers no longer exist.
void forget_workers();

}  // namespace plait

#include "base/workers.h"

#include <sched.h>
#include <signal.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/cpu_quota.h"
#include "base/float_mode.h"
#include "base/process.h"

namespace plait {
namespace {

using Clock = std::chrono::steady_clock;

// Below this many multiply-adds a thread, waking it costs about as much as it saves.
constexpr size_t work_per_woken_thread = 1 << 21;
// A long computation keeps the workers awake, and so can share much smaller kernels. In a short
// one, moving the weights between the cores' caches would cost more than that gains.
constexpr size_t long_computation = 1 << 24, work_per_awake_thread = 1 << 18;
// A thread that evaluated this recently is taken to be recording its next graph.
constexpr auto claim_lasts = std::chrono::milliseconds(100);
// Kernels come in runs, so a worker looks for the next one for a moment before it sleeps.
constexpr auto linger = std::chrono::microseconds(300);

std::atomic<size_t> chosen_limit{0};
std::array<std::atomic<Clock::time_point>, 256> claimed_until;

auto& own_claim() { return claimed_until[thread_number() % claimed_until.size()]; }

size_t cores_in_affinity() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

size_t usable_cores() {
  static const size_t quota = cores_in_quota();
  return std::min(cores_in_affinity(), quota);
}

size_t free_cores() {
  const size_t limit = thread_limit();
  if (limit == 1) return 1;
  const auto now = Clock::now();
  const size_t others = std::ranges::count_if(claimed_until, [&](const auto& until) {
    return until.load(std::memory_order_relaxed) > now && &until != &own_claim();
  });
  return others >= limit ? 1 : limit - others;
}

// What the calling thread knows within its CoreClaim.
struct Claimed {
  bool active = false, is_long = false;
  size_t free_cores = 0;  // Zero until they are counted.
};
thread_local Claimed claimed;

struct Job {
  const std::function<void(size_t)>& task;
  size_t count;
  std::atomic<ptrdiff_t> seats;
  std::atomic<size_t> next{0};

  void work() {
    for (size_t index; (index = next++) < count;) task(index);
  }
};

// One job at a time. A worker that is awake takes it up with no lock and no system call.
class Workers {
 public:
  // The caller works too, and so never waits for a worker that is slow to wake.
  void run(Job& job) {
    if (busy_.exchange(true, std::memory_order_acquire)) return job.work();
    start_threads(size_t(job.seats));
    job_ = &job;
    ++posts_;
    if (sleeping_ > 0) {
      const std::lock_guard lock(mutex_);
      posted_.notify_all();
    }
    job.work();
    job_ = nullptr;
    for (size_t spins = 0; helping_ > 0; ++spins) {
      if (spins > 2000) std::this_thread::yield();
    }
    busy_.store(false, std::memory_order_release);
  }

 private:
  void start_threads(size_t count) try {
    for (; started_ < count; ++started_) std::thread([this] { serve(); }).detach();
  } catch (const std::exception&) {
    // The system has no more threads: those that exist do the work.
  }

  void serve() {
    // A signal that lands here would not interrupt the thread that has Python's handlers.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    const FlushDenormals flush;
    for (uint64_t seen = 0;;) {
      wait_for_post_after(seen);
      seen = posts_;
      ++helping_;
      if (Job* job = job_; job && --job->seats >= 0) job->work();
      --helping_;
    }
  }

  // Yielding leaves the core to any other program that wants it.
  void wait_for_post_after(uint64_t seen) {
    const auto until = Clock::now() + linger;
    while (posts_ == seen && Clock::now() < until) std::this_thread::yield();
    if (posts_ != seen) return;
    std::unique_lock lock(mutex_);
    ++sleeping_;
    posted_.wait(lock, [&] { return posts_ != seen; });
    --sleeping_;
  }

  std::atomic<bool> busy_{false};
  size_t started_ = 0;
  std::atomic<size_t> sleeping_{0};
  std::mutex mutex_;
  std::condition_variable posted_;
  alignas(64) std::atomic<uint64_t> posts_{0};
  std::atomic<Job*> job_{nullptr};
  alignas(64) std::atomic<size_t> helping_{0};
};

}  // namespace

void set_thread_limit(size_t limit) { chosen_limit = limit; }

size_t thread_limit() {
  const size_t chosen = chosen_limit;
  return chosen == 0 ? usable_cores() : std::min(chosen, usable_cores());
}

CoreClaim::CoreClaim(size_t work) {
  own_claim().store(Clock::time_point::max(), std::memory_order_relaxed);
  claimed = {.active = true, .is_long = work >= long_computation};
}

CoreClaim::~CoreClaim() {
  own_claim().store(Clock::now() + claim_lasts, std::memory_order_relaxed);
  claimed = {};
}

size_t threads_for(size_t work) {
  if (work < 2 * work_per_awake_thread || chosen_limit == 1) return 1;
  Claimed alone;
  Claimed& known = claimed.active ? claimed : alone;
  const size_t wanted = work / (known.is_long ? work_per_awake_thread : work_per_woken_thread);
  if (wanted < 2) return 1;
  if (known.free_cores == 0) known.free_cores = free_cores();
  return std::min(known.free_cores, wanted);
}

void run_tasks(size_t count, size_t threads, const std::function<void(size_t)>& task) {
  Job job{task, count, ptrdiff_t(threads - 1)};
  immortal<Workers>().run(job);
}

void forget_workers() {
  std::construct_at(&immortal<Workers>());
  for (auto& until : claimed_until) until = Clock::time_point();
}

}  // namespace plait

#include "base/workers.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/float_mode.h"
#include "base/process.h"

namespace plait {
namespace {

using Clock = std::chrono::steady_clock;

// Below this many multiply-adds a thread, waking it costs about as much as it saves.
constexpr size_t work_per_thread = 1 << 21;
// A thread that evaluated this recently is taken to be recording its next graph.
constexpr auto claim_lasts = std::chrono::milliseconds(100);
// Kernels come in runs, so a worker looks for the next one for a moment before it sleeps.
constexpr auto linger = std::chrono::microseconds(200);

std::atomic<size_t> chosen_limit{0};
std::array<std::atomic<Clock::time_point>, 256> claimed_until;

auto& own_claim() { return claimed_until[thread_number() % claimed_until.size()]; }

size_t usable_cores() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

struct Job {
  const std::function<void(size_t)>& task;
  size_t count;
  size_t seats;
  std::atomic<size_t> next{0};
  std::atomic<size_t> helping{0};

  void work() {
    for (size_t index; (index = next++) < count;) task(index);
  }
};

class Workers {
 public:
  // The caller works too, and so never waits for a worker that is slow to wake.
  void run(Job& job) {
    const bool posted = post(job);
    job.work();
    if (!posted) return;
    {
      std::lock_guard lock(mutex_);
      job_ = nullptr;
    }
    while (job.helping > 0) std::this_thread::yield();
  }

 private:
  bool post(Job& job) {
    {
      std::lock_guard lock(mutex_);
      if (job_) return false;
      try {
        for (; started_ < job.seats; ++started_) std::thread([this] { serve(); }).detach();
      } catch (const std::system_error&) {
        // The system has no more threads: those that exist do the work.
      }
      job_ = &job;
      ++posts_;
    }
    posted_.notify_all();
    return true;
  }

  void serve() {
    FlushDenormals flush;
    for (uint64_t seen = 0;;) {
      const auto until = Clock::now() + linger;
      while (posts_ == seen && Clock::now() < until) std::this_thread::yield();
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return posts_ != seen; });
      seen = posts_;
      if (!job_ || job_->seats == 0) continue;
      Job& job = *job_;
      --job.seats;
      ++job.helping;
      lock.unlock();
      job.work();
      --job.helping;
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::atomic<uint64_t> posts_{0};
  Job* job_ = nullptr;
  size_t started_ = 0;
};

}  // namespace

void set_thread_limit(size_t limit) { chosen_limit = limit; }

size_t thread_limit() {
  const size_t chosen = chosen_limit;
  return chosen == 0 ? usable_cores() : std::min(chosen, usable_cores());
}

CoreClaim::CoreClaim() { own_claim().store(Clock::time_point::max(), std::memory_order_relaxed); }

CoreClaim::~CoreClaim() {
  own_claim().store(Clock::now() + claim_lasts, std::memory_order_relaxed);
}

size_t threads_for(size_t work) {
  if (work < 2 * work_per_thread || chosen_limit == 1) return 1;
  const size_t limit = thread_limit();
  if (limit == 1) return 1;
  const auto now = Clock::now();
  const size_t others = std::ranges::count_if(claimed_until, [&](const auto& until) {
    return until.load(std::memory_order_relaxed) > now && &until != &own_claim();
  });
  return others >= limit ? 1 : std::min(limit - others, work / work_per_thread);
}

void run_tasks(size_t count, size_t threads, const std::function<void(size_t)>& task) {
  Job job{task, count, threads - 1};
  immortal<Workers>().run(job);
}

void forget_workers() {
  std::construct_at(&immortal<Workers>());
  for (auto& until : claimed_until) until = Clock::time_point();
}

}  // namespace plait

#include "base/workers.h"

#include <sched.h>
#include <signal.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/cpu_quota.h"
#include "base/float_mode.h"
#include "base/process.h"
#include "base/sharing_trials.h"

namespace plait {
namespace {

using Clock = std::chrono::steady_clock;

// Below this many multiply-adds a thread, waking it costs about as much as it saves.
constexpr size_t work_per_woken_thread = 1 << 21;
// A long computation keeps the workers awake, and so can share much smaller kernels. In a short
// one, moving the weights between the cores' caches would cost more than that gains.
constexpr size_t long_computation = 1 << 24, work_per_awake_thread = 1 << 17;
// A kernel this large gains from other cores even if they share no cache.
constexpr size_t work_always_shared = 1 << 26;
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
thread_local SharingTrials trials;
thread_local Clock::time_point last_claim_end;

bool may_share(size_t work) { return work >= 2 * work_per_awake_thread && chosen_limit != 1; }

void wait_a_moment(size_t spins_so_far) {
  if (spins_so_far > 2000) std::this_thread::yield();
}

// Tasks that their caller waits for.
struct Job {
  const std::function<void(size_t)>& task;
  size_t count, workers;
  std::atomic<size_t> next{0};

  void work() {
    for (size_t index; (index = next++) < count;) task(index);
  }
};

// Jobs that run one after another while their callers go on.
class BackgroundQueue {
 public:
  Ticket add(size_t count, size_t workers, std::function<void(size_t)> task) {
    const std::lock_guard lock(mutex_);
    jobs_.push_back({std::move(task), count, workers});
    return ++added_;
  }

  // Runs a task, if there is one that may start and that worker number `worker` may take.
  bool run_one(size_t worker) {
    if (ended_ == added_) return false;
    std::unique_lock lock(mutex_);
    if (jobs_.empty()) return false;
    Entry& job = jobs_.front();
    if (job.started == job.count || worker >= job.workers) return false;
    const size_t index = job.started++;
    lock.unlock();
    job.task(index);
    lock.lock();
    if (++job.ended == job.count) jobs_.pop_front(), ++ended_;
    return true;
  }

  // In the child of a fork, whose forking thread may still hold a ticket.
  void resume_after(Ticket last) { added_ = ended_ = last; }

  Ticket added() const { return added_; }
  Ticket ended() const { return ended_; }

 private:
  struct Entry {
    std::function<void(size_t)> task;
    size_t count, workers;
    size_t started = 0, ended = 0;
  };

  std::mutex mutex_;
  std::deque<Entry> jobs_;
  std::atomic<Ticket> added_{0}, ended_{0};
};

// One Job at a time. A worker that is awake takes it up with no lock and no system call.
class Workers {
 public:
  // The caller works too, and so never waits for a worker that is slow to wake.
  void run(Job& job) {
    if (busy_.exchange(true, std::memory_order_acquire)) return job.work();
    start_threads(job.workers);
    job_ = &job;
    post();
    job.work();
    job_ = nullptr;
    for (size_t spins = 0; helping_ > 0; ++spins) wait_a_moment(spins);
    busy_.store(false, std::memory_order_release);
  }

  Ticket start(size_t count, size_t workers, std::function<void(size_t)> task) {
    start_threads(workers);
    const Ticket ticket = background.add(count, workers, std::move(task));
    post();
    return ticket;
  }

  bool run_background_task(size_t worker) {
    const Ticket ended = background.ended();
    if (!background.run_one(worker)) return false;
    // The other workers may have found nothing to start until now.
    if (background.ended() != ended && background.ended() != background.added()) post();
    return true;
  }

  alignas(64) BackgroundQueue background;

 private:
  void start_threads(size_t count) try {
    if (started_ >= count) return;
    const std::lock_guard lock(mutex_);
    for (; started_ < count; ++started_) {
      std::thread([this, number = size_t(started_)] { serve(number); }).detach();
    }
  } catch (const std::exception&) {
    // The system has no more threads: those that exist do the work.
  }

  void post() {
    ++posts_;
    if (sleeping_ == 0) return;
    const std::lock_guard lock(mutex_);
    posted_.notify_all();
  }

  void serve(size_t number) {
    // A signal that lands here would not interrupt the thread that has Python's handlers.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    const FlushDenormals flush;
    for (uint64_t seen = 0;;) {
      wait_for_post_after(seen);
      do {
        seen = posts_;
        ++helping_;
        if (Job* job = job_; job && number < job->workers) job->work();
        --helping_;
      } while (run_background_task(number));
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

  alignas(64) std::atomic<bool> busy_{false};
  std::atomic<size_t> started_{0};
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

CoreClaim::CoreClaim(size_t work) : work_(work) {
  own_claim().store(Clock::time_point::max(), std::memory_order_relaxed);
  claimed = {.active = true, .is_long = work >= long_computation};
  // A lingering worker may slow what comes between two claims, so a short gap counts too.
  if (may_share(work)) start_ = std::max(last_claim_end, Clock::now() - 2 * linger);
}

CoreClaim::~CoreClaim() {
  last_claim_end = Clock::now();
  own_claim().store(last_claim_end + claim_lasts, std::memory_order_relaxed);
  claimed = {};
  if (start_) trials.note(work_, last_claim_end - *start_);
}

size_t threads_for(size_t work) {
  if (!may_share(work) || (work < work_always_shared && !trials.shares())) return 1;
  Claimed alone;
  Claimed& known = claimed.active ? claimed : alone;
  const size_t wanted = work / (known.is_long ? work_per_awake_thread : work_per_woken_thread);
  if (wanted < 2) return 1;
  if (known.free_cores == 0) known.free_cores = free_cores();
  return std::min(known.free_cores, wanted);
}

void run_tasks(size_t count, size_t threads, const std::function<void(size_t)>& task) {
  Job job{task, count, threads - 1};
  immortal<Workers>().run(job);
}

Ticket start_tasks(size_t count, size_t threads, std::function<void(size_t)> task) {
  return immortal<Workers>().start(count, threads - 1, std::move(task));
}

bool has_ended(Ticket ticket) {
  return ticket == 0 || immortal<Workers>().background.ended() >= ticket;
}

void finish_tasks(Ticket ticket) {
  if (has_ended(ticket)) return;
  const FlushDenormals flush;
  constexpr size_t as_first_worker = 0;  // Which may take any task.
  for (size_t spins = 0; !has_ended(ticket);) {
    if (!immortal<Workers>().run_background_task(as_first_worker)) wait_a_moment(spins++);
  }
}

void finish_all_tasks() { finish_tasks(immortal<Workers>().background.added()); }

void forget_workers() {
  const Ticket last = immortal<Workers>().background.added();
  std::construct_at(&immortal<Workers>())->background.resume_after(last);
  for (auto& until : claimed_until) until = Clock::time_point();
}

}  // namespace plait

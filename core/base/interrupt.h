// Lets Ctrl-C stop a long computation between two of its steps.
#pragma once

#include <chrono>
#include <cstddef>

namespace plait {

// Runs the handlers of any signals that have arrived, and throws what they throw. The bindings
// supply it.
inline void (*handle_signals)() = [] {};

// Calls `handle_signals` at intervals, for as long as one computation lasts.
class InterruptPoller {
 public:
  // Call it after each step, with that step's cost in multiply-adds.
  void advance(size_t work) {
    work_ += work;
    if (work_ >= work_between_clock_reads) poll();
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr size_t work_between_clock_reads = 1 << 22;
  // Handling signals takes the GIL, which another thread can withhold for 5 ms each time.
  static constexpr auto interval = std::chrono::milliseconds(40);

  void poll() {
    work_ = 0;
    const Clock::time_point now = Clock::now();
    if (last_ == Clock::time_point()) last_ = now;
    if (now - last_ < interval) return;
    handle_signals();
    last_ = Clock::now();
  }

  size_t work_ = 0;
  Clock::time_point last_;
};

}  // namespace plait

// What `plait.profile` records. While no trace is running, a Timed costs one load.
#pragma once

#include <atomic>

#include "graph/node.h"

namespace plait {

// How a profile names a class of batches, which it outlives.
struct TraceLabel {
  std::string primitive;
  std::string weights;  // For a product on weights, their shape.
};

struct TraceEvent {
  const char* phase;
  std::shared_ptr<const TraceLabel> label;  // Null unless a primitive ran.
  size_t nodes;
  size_t flops;  // Of products.
  uint64_t thread;
  int64_t start, duration;  // In nanoseconds.
};

struct Trace {
  static constexpr size_t most_events = 2'000'000;

  std::vector<TraceEvent> events;
  size_t events_dropped = 0;
  int64_t start = 0, duration = 0;
  int64_t recording_time = 0;
  size_t operations_recorded = 0;
};

// There is one trace at a time, and it covers every thread.
void start_trace();
Trace stop_trace();

inline std::atomic<bool> tracing{false};

// Adds its own lifetime to the trace.
class Timed {
 public:
  // Recording is summed, since it comes in millions of tiny pieces.
  static constexpr const char* recording = nullptr;

  explicit Timed(const char* phase, std::span<Node* const> batch = {})
      : phase_(phase), batch_(batch), start_(tracing.load(std::memory_order_relaxed) ? now() : 0) {}
  ~Timed() {
    if (start_ != 0) finish();
  }
  Timed(const Timed&) = delete;

  static int64_t now();

 private:
  void finish() noexcept;

  const char* phase_;
  std::span<Node* const> batch_;
  int64_t start_;
};

}  // namespace plait

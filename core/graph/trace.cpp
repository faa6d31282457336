#include "graph/trace.h"

#include <chrono>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/process.h"

namespace plait {
namespace {

struct RunningTrace : Trace {
  std::mutex mutex;
};

const std::shared_ptr<const TraceLabel>& label_of(const Signature& signature) {
  std::shared_ptr<const TraceLabel>& label = signature.batch_class->label;
  if (label) return label;
  std::ostringstream weights;
  if (signature.deferred_rows > 0) weights << signature.shape(signature.is_shared(1));
  return label = std::make_shared<TraceLabel>(TraceLabel{signature.primitive->name, weights.str()});
}

}  // namespace

void start_trace() {
  RunningTrace& trace = immortal<RunningTrace>();
  std::lock_guard lock(trace.mutex);
  if (tracing) fail(Fault::state, "[profile] expected one profile at a time, got a second");
  trace.start = Timed::now();
  tracing = true;
}

Trace stop_trace() {
  RunningTrace& trace = immortal<RunningTrace>();
  std::lock_guard lock(trace.mutex);
  tracing = false;
  trace.duration = Timed::now() - trace.start;
  return std::exchange<Trace>(trace, {});
}

int64_t Timed::now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void Timed::finish() noexcept {
  const int64_t duration = now() - start_;
  RunningTrace& trace = immortal<RunningTrace>();
  std::lock_guard lock(trace.mutex);
  if (!tracing || start_ < trace.start) return;
  if (phase_ == recording) {
    trace.recording_time += duration;
    ++trace.operations_recorded;
    return;
  }
  try {
    if (trace.events.size() == Trace::most_events) throw std::bad_alloc();
    size_t flops = 0;
    for (const Node* node : batch_)
      flops += node->signature->is_product * 2 * node->signature->work;
    trace.events.push_back({phase_, batch_.empty() ? nullptr : label_of(*batch_[0]->signature),
                            batch_.size(), flops, thread_number(), start_, duration});
  } catch (const std::bad_alloc&) {
    ++trace.events_dropped;
  }
}

}  // namespace plait

#include "schedule/trace.h"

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

std::shared_ptr<const TraceLabel> make_label(const Signature& signature) {
  constexpr size_t most_shapes = 4;
  const size_t count = signature.operands.size();
  std::ostringstream shapes;
  for (size_t slot = 0; slot < std::min(count, most_shapes); ++slot) {
    shapes << (slot ? " " : "") << signature.shape(slot);
  }
  if (count > most_shapes) shapes << " and " << count - most_shapes << " more";
  const size_t flops = signature.defers ? 2 * signature.work : 0;
  return std::make_shared<TraceLabel>(TraceLabel{signature.primitive->name, shapes.str(), flops});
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
    if (signature_ && !signature_->label) signature_->label = make_label(*signature_);
    trace.events.push_back({phase_, signature_ ? signature_->label : nullptr, nodes_,
                            thread_number(), start_, duration});
  } catch (const std::bad_alloc&) {
    ++trace.events_dropped;
  }
}

}  // namespace plait

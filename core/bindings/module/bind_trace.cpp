#include <nanobind/stl/string.h>

#include <unordered_map>

#include "bindings/module/bind.h"
#include "graph/trace.h"

namespace plait {
namespace {

// The fields that `Profile` reads.
nb::tuple export_trace() {
  const Trace trace = stop_trace();
  // One tuple for each class of batches, so that Python can tell them apart by identity.
  std::unordered_map<const TraceLabel*, nb::object> labels{{nullptr, nb::make_tuple("", "")}};
  nb::list events;
  for (const TraceEvent& event : trace.events) {
    nb::object& label = labels[event.label.get()];
    if (!label) label = nb::make_tuple(event.label->primitive, event.label->weights);
    events.append(nb::make_tuple(event.phase, label, event.nodes, event.flops, event.thread,
                                 event.start - trace.start, event.duration));
  }
  return nb::make_tuple(events, trace.events_dropped, trace.duration, trace.recording_time,
                        trace.operations_recorded);
}

}  // namespace

void bind_trace(nb::module_& module) {
  module.def("start_trace", start_trace);
  module.def("stop_trace", export_trace);
}

}  // namespace plait

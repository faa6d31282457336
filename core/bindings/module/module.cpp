#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/narrow/kernels.h"
#include "base/workers.h"
#include "bindings/compile/compiled.h"
#include "bindings/handle.h"
#include "bindings/lstm.h"
#include "bindings/module/bind.h"
#include "bindings/random.h"

NB_MODULE(_core, module) {
  using namespace plait;
  nb::set_leak_warnings(false);  // Daemon threads rightly hold objects at exit.
  bind_interpreter(module);
  module.attr("instruction_set") = kernels().instruction_set;
  module.attr("bfloat16_instruction_set") = narrow_kernels(Storage::bfloat16).instruction_set;
  module.attr("int8_instruction_set") = narrow_kernels(Storage::int8).instruction_set;
  module.def("instruction_sets", instruction_sets);
  module.def("thread_number", thread_number);
  module.def("thread_limit", thread_limit);
  module.def("set_thread_limit", set_thread_limit);
  bind_random(module);
  bind_memory(module);
  bind_handle(module);
  bind_containers(module);
  bind_devices(module);
  bind_graph(module);
  bind_operations(module);
  bind_compiled(module);
  bind_lstm(module);
  bind_dynet_inputs(module);
  bind_dynet_trainer(module);
  bind_dynet_graphs(module);
  bind_dynet_values(module);
  bind_trace(module);
  bind_weights(module);
  bind_tables(module);
  bind_cache(module);
}

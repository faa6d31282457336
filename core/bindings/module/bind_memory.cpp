#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "base/error.h"
#include "bindings/module/bind.h"
#include "bindings/recording.h"
#include "memory/pool.h"

namespace plait {
namespace {

using namespace nb::literals;

// A block in Python's hands. It refuses to be freed twice, used after that, or freed under a view.
struct UserBlock {
  UserBlock(Block block, bool on_host) : block(std::move(block)), on_host(on_host) {}

  Block& live(const char* action) {
    if (!block) fail(Fault::state, "[Block] cannot ", action, ": the block has been freed");
    return *block;
  }

  // Gives the reason if it cannot.
  const char* free() {
    std::lock_guard lock(mutex);
    live("free it again");
    if (views > 0) return "[Block] cannot free it while a memoryview or an array still uses it";
    block.reset();
    return nullptr;
  }

  std::mutex mutex;
  std::optional<Block> block;
  const bool on_host;
  size_t views = 0;
};

int open_view(PyObject* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  try {
    UserBlock& user = nb::cast<UserBlock&>(nb::handle(self));
    std::lock_guard lock(user.mutex);
    const Block& block = user.live("view it");
    if (!user.on_host) fail(Fault::type, "[Block] cannot view it: the block is a GPU's");
    if (PyBuffer_FillInfo(view, self, block.data(), Py_ssize_t(block.size()), 0, flags) < 0)
      return -1;
    ++user.views;
    return 0;
  } catch (const std::exception&) {
    raise_current_exception();
    return -1;
  }
}

void close_view(PyObject* self, Py_buffer*) {
  UserBlock& user = *nb::inst_ptr<UserBlock>(self);
  std::lock_guard lock(user.mutex);
  --user.views;
}

std::shared_ptr<UserBlock> allocate(Pool& pool, size_t bytes) {
  return std::make_shared<UserBlock>(pool.allocate(bytes),
                                     pool.settings().first->device_number() == 0);
}

nb::tuple stats_tuple(const Pool::Stats& stats) {
  return nb::make_tuple(stats.used, stats.reserved, stats.peak, stats.fallback, stats.largest_free,
                        stats.peak_reserved, stats.system_allocations);
}

nb::tuple snapshot(const Pool& pool) {
  const Pool::Snapshot taken = pool.snapshot();
  nb::list pieces, history;
  for (const Pool::Piece& piece : taken.pieces) {
    pieces.append(nb::make_tuple(reinterpret_cast<uintptr_t>(piece.address), piece.size, piece.used,
                                 piece.starts_chunk, piece.tier, piece.huge));
  }
  for (const Pool::Sample& sample : taken.history) {
    history.append(nb::make_tuple(sample.used, sample.reserved));
  }
  return nb::make_tuple(stats_tuple(taken.stats), pieces, history, taken.stride);
}

std::shared_ptr<Pool> make_pool(size_t min_chunk, size_t max_chunk, std::optional<size_t> limit,
                                std::optional<nb::bytes> spill_folder, bool free_idle,
                                size_t device) {
  const Pool::Settings& tiers = device_numbered(device).pool()->settings();
  Pool::Settings settings{min_chunk, max_chunk, limit, free_idle, tiers.first, tiers.fallback};
  if (spill_folder) settings.fallback = spill_files({spill_folder->c_str(), spill_folder->size()});
  return std::make_shared<Pool>(std::move(settings));
}

void bind_block(nb::module_& module) {
  static PyType_Slot buffer_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(open_view)},
                                       {Py_bf_releasebuffer, reinterpret_cast<void*>(close_view)},
                                       {}};
  nb::class_<UserBlock>(
      module, "Block", nb::type_slots(buffer_slots),
      "Bytes from a pool. They go back on `free()`, or when the block is dropped.")
      .def_prop_ro("address",
                   [](UserBlock& self) {
                     std::lock_guard lock(self.mutex);
                     return reinterpret_cast<uintptr_t>(self.live("give its address").data());
                   })
      .def_prop_ro("size",
                   [](UserBlock& self) {
                     std::lock_guard lock(self.mutex);
                     return self.live("give its size").size();
                   })
      .def("free", [](UserBlock& self) {
        if (const char* refusal = self.free()) throw nb::buffer_error(refusal);
      });
}

size_t trim(Pool& pool) {
  drop_scratch_graph();
  return pool.trim();
}

}  // namespace

void bind_memory(nb::module_& module) {
  bind_block(module);
  nb::class_<Pool>(module, "Pool")
      .def("alloc", allocate)
      .def("stats", [](const Pool& self) { return stats_tuple(self.stats()); })
      .def("trim", trim)
      .def("snapshot", snapshot);
  module.def("make_pool", make_pool, "min_chunk"_a, "max_chunk"_a, "limit"_a.none(),
             "spill_folder"_a.none(), "free_idle"_a, "device"_a);
  module.def("default_pool", [](size_t device) { return device_numbered(device).pool(); });
}

}  // namespace plait

#include <nanobind/stl/shared_ptr.h>

#include "bindings/handle.h"
#include "bindings/module/bind.h"
#include "values/cache.h"

namespace plait {
namespace {

// Gives the longer cache, and the constant that stands for its use in a graph.
nb::tuple extend_cache(const Cache& earlier, nb::handle tensor_class, size_t count,
                       const std::shared_ptr<Pool>& pool) {
  const auto use = std::make_shared<CacheUse>(earlier, count, *pool);
  const std::shared_ptr<Array> constant = Array::zeros(Type(Shape{}));
  constant->attachment = use;
  return nb::make_tuple(Cache(use->cache()),
                        Handle::make(Handle::checked_class(tensor_class), constant));
}

nb::tuple read_cache(const Cache& cache, nb::handle tensor_class, size_t layer) {
  if (layer >= cache.layers || !cache.is_complete()) {
    fail(Fault::state, "expected a layer of a cache that has been computed");
  }
  const Type type(
      Shape{int64_t(cache.length()), int64_t(cache.heads), int64_t(cache.layout.key_width)});
  const auto keys = std::make_shared<Array>(type), values = std::make_shared<Array>(type);
  cache.read(layer, keys->data(), values->data());
  PyTypeObject* kind = Handle::checked_class(tensor_class);
  return nb::make_tuple(Handle::make(kind, keys), Handle::make(kind, values));
}

// The parameters that a cache is computed from. Each step asks about all of them.
struct CacheSources {
  explicit CacheSources(nb::iterable parameters) {
    for (nb::handle parameter : parameters) all.push_back(Handle::of(parameter).parameter());
  }
  bool any(auto test) const {
    return std::ranges::any_of(all, [&](const auto& weights) { return test(*weights); });
  }

  std::vector<std::shared_ptr<Weights>> all;
};

}  // namespace

void bind_cache(nb::module_& module) {
  nb::class_<Cache>(module, "Cache")
      .def("__init__",
           [](Cache* self, size_t layers, size_t heads, size_t width, bool narrow) {
             const Precision precision = narrow ? Precision::bfloat16 : Precision::float32;
             std::construct_at(self, layers, heads, PageLayout(width, width, precision));
           })
      .def_prop_ro("is_complete", &Cache::is_complete)
      .def_ro("layers", &Cache::layers)
      .def("first", &Cache::first)
      .def("extend", extend_cache)
      .def("read", read_cache);
  nb::class_<CacheSources>(module, "CacheSources")
      .def(nb::init<nb::iterable>())
      .def("changed_after",
           [](const CacheSources& self, uint64_t steps) {
             return self.any([&](const Weights& one) { return one.changed_after(steps); });
           })
      .def("any_trains",
           [](const CacheSources& self) {
             return self.any([](const Weights& one) { return one.requires_grad.load(); });
           })
      .def("any_on_a_gpu", [](const CacheSources& self) {
        return self.any([](const Weights& one) { return !one.device().is_host(); });
      });
}

}  // namespace plait

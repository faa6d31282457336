// The keys of random draws. Every graph and every example makes a stream, so this is native.
#include <atomic>

#include "bindings/module/bind.h"

namespace plait {
namespace {

// An endless supply of keys, and of streams below this one. Any thread may take from it.
class KeyStream {
 public:
  explicit KeyStream(uint64_t key) : key_(key) {}

  // One step of SplitMix64.
  uint64_t mixed(uint64_t number) const {
    uint64_t key = key_ + (number + 1) * 0x9E3779B97F4A7C15;
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9;
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB;
    return key ^ (key >> 31);
  }
  uint64_t next() { return mixed(std::atomic_ref(taken_)++); }

 private:
  uint64_t key_, taken_ = 0;
};

}  // namespace

void bind_random(nb::module_& module) {
  nb::class_<KeyStream>(module, "Stream", nb::is_weak_referenceable())
      .def(nb::init<uint64_t>())
      .def("child", [](KeyStream& self, uint64_t number) { return KeyStream(self.mixed(number)); })
      .def("next_child", [](KeyStream& self) { return KeyStream(self.next()); })
      .def("next_key", [](KeyStream& self) { return int64_t(self.next() >> 1); });
}

}  // namespace plait

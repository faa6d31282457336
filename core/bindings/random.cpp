#include "bindings/random.h"

#include <atomic>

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
  uint64_t taken() { return std::atomic_ref(taken_).load(); }
  void set_taken(uint64_t count) { std::atomic_ref(taken_).store(count); }

 private:
  uint64_t key_, taken_ = 0;
};

// It holds (an example's stream, the number of the thread that runs it, ...) or None.
nb::handle example_variable() {
  static const nb::handle variable = checked(PyContextVar_New("plait.example", Py_None)).release();
  return variable;
}

nb::object stream_of(nb::handle graph) {
  static const nb::handle name = PyUnicode_InternFromString("_stream");
  return nb::getattr(graph, name);
}

}  // namespace

int64_t draw_key(nb::handle stream) {
  const nb::object of_example = this_threads(example_variable());
  return int64_t(nb::cast<KeyStream&>(of_example ? nb::handle(of_example) : stream).next() >> 1);
}

int64_t draw_key_in(nb::handle graph) { return draw_key(stream_of(graph)); }

void restart_stream(nb::handle graph, nb::handle parent_stream) {
  nb::cast<KeyStream&>(stream_of(graph)) = KeyStream(nb::cast<KeyStream&>(parent_stream).next());
}

uint64_t example_key() {
  const nb::object stream = this_threads(example_variable());
  return stream ? nb::cast<KeyStream&>(stream).mixed(0) : 0;
}

bool in_example() {
  PyObject* entry = nullptr;
  if (PyContextVar_Get(example_variable().ptr(), Py_None, &entry) < 0) throw nb::python_error();
  return !nb::steal(entry).is_none();
}

void bind_random(nb::module_& module) {
  nb::class_<KeyStream>(module, "KeyStream", nb::is_weak_referenceable())
      .def(nb::init<uint64_t>())
      .def_prop_rw("taken", &KeyStream::taken, &KeyStream::set_taken)
      .def("child", [](KeyStream& self, uint64_t number) { return KeyStream(self.mixed(number)); })
      .def("next_child", [](KeyStream& self) { return KeyStream(self.next()); })
      .def("next_key", [](KeyStream& self) { return int64_t(self.next() >> 1); });
  module.attr("example_stream") = example_variable();
  module.def("draw_key", draw_key);
}

}  // namespace plait

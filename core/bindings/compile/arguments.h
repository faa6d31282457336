// The arguments of a call of a compiled function, taken apart into tensors and a key.
#pragma once

#include "bindings/handle.h"

namespace plait {

class Arguments {
 public:
  // Keys that were made lately. A bytes object remembers its hash, which is slow to compute.
  using RecentKeys = std::array<nb::object, 64>;

  // From a tuple, and a dict or null.
  Arguments(nb::handle positional, PyObject* keywords);

  // Equal for two calls just if one trace serves both. Null if an argument cannot be part of a key.
  // With `any_lengths`, the key tells only whether each axis is empty, has one entry, or has more.
  nb::object key(bool train, bool any_lengths, RecentKeys& recent) const;

  // The tensors among the arguments, parameters included, in order. Lists, tuples and dicts are
  // searched too.
  SmallVector<nb::object> tensors;
  // One of them that is in a graph, if any is.
  const Handle::InGraph* place = nullptr;
  bool several_graphs = false, has_view = false;

 private:
  void add(PyObject* value, size_t depth);
  void add_tensor(PyObject* object, const Handle& handle);

  SmallVector<uint64_t, 64> words_;
  SmallVector<uint32_t, 32> lengths_;
  std::vector<nb::object> settings_;  // Those that are compared by value.
  bool usable_ = true;
};

}  // namespace plait

// The Python state that a trace depends on, in a form that each call can check quickly.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "bindings/interpreter.h"

namespace plait {

// It holds no object that could lead back to a model. An object that may have been freed is known
// by its address together with its class and its contents, which are all that the trace saw of it.
class Guard {
 public:
  // From the `Observation`s of `plait.engine._compile.dependencies`, which must allow weak
  // references.
  Guard(nb::iterable roots, std::vector<nb::object> tensors);
  Guard(const Guard&) = delete;

  bool holds() const;
  // Whether the function can reach this constant tensor by itself, and so could tell it from
  // others.
  bool has_tensor(nb::handle tensor) const {
    return std::ranges::any_of(tensors_, [&](nb::handle own) { return own.is(tensor); });
  }

 private:
  struct Check;
  struct Member {
    nb::object name;
    PyObject* (*get)(PyObject* object, PyObject* name);  // For an attribute. Gives a new reference.
    std::unique_ptr<Check> check;  // Null if there must be nothing by that name.
  };
  struct Check {
    explicit Check(nb::handle observation);
    bool holds(PyObject* object) const {
      return object == address && (is_constant || has_same_contents(object));
    }
    bool has_same_contents(PyObject* object) const;
    bool has_same_members(PyObject* object) const;
    bool has_same_items(PyObject* object) const;

    PyObject* address;
    bool is_constant;
    nb::object kept;  // A constant, so that its address stays its own.
    PyTypeObject* type;
    unsigned version = 0;                     // Of a class that can change.
    std::optional<std::vector<Check>> items;  // A dict's keys and values take turns.
    std::vector<Member> attributes, entries;
    nb::object bytes;  // Of an array, with its shape and dtype.
    // A dict's version when its items and entries last held, or 0. While it has that version, only
    // what they hold in turn can have changed.
    mutable uint64_t checked_version = 0;
    std::vector<const Check*> changeable;  // Those of its items and entries that are not constant.
  };

  std::vector<std::pair<nb::object, Check>> roots_;  // Each with a weak reference.
  std::vector<nb::object> tensors_;
};

}  // namespace plait

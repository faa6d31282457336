// Living with the interpreter: its lock, its forks, its shutdown and its exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include <span>

namespace nb = nanobind;

namespace plait {

// Lets other Python threads run for a scope. A fork waits for such scopes to end, so that its
// child inherits none of the core's locks in a held state.
class WithoutPython {
 public:
  explicit WithoutPython(bool worthwhile = true);
  ~WithoutPython();
  WithoutPython(const WithoutPython&) = delete;

 private:
  bool left_;
};

// Comes back to Python for a scope, from inside WithoutPython or not.
class WithPython {
 public:
  WithPython();
  ~WithPython();
  WithPython(const WithPython&) = delete;

 private:
  bool returned_;
};

// Below this many multiply-adds, winning the GIL back can take longer than the work.
inline constexpr size_t work_worth_leaving = 1 << 19;

// Whether a thread was left behind in the parent of a fork.
bool lost_in_fork(uint64_t thread);

nb::object call_python(nb::handle function, std::span<PyObject* const> arguments,
                       PyObject* keywords = nullptr);
template <class... Arguments>
nb::object call_python_with(nb::handle function, const Arguments&... arguments) {
  const std::array<PyObject*, sizeof...(Arguments)> pointers{arguments.ptr()...};
  return call_python(function, pointers);
}

// From a context variable that holds None or (a value, the number of the thread that set it, ...):
// the value. Null if there is none, or if this thread has only inherited it.
nb::object this_threads(nb::handle variable);

// Inside a catch block: raises the C++ exception in Python.
void raise_current_exception();

// For functions that CPython calls directly.
template <class Body>
PyObject* guarded(Body body) {
  try {
    return body().release().ptr();
  } catch (const std::exception&) {
    raise_current_exception();
    return nullptr;
  }
}

inline nb::object checked(PyObject* created) {
  if (!created) throw nb::python_error();
  return nb::steal(created);
}

// What a weak reference refers to. If that has gone, this is null or None.
inline nb::object referent(nb::handle reference) {
#if PY_VERSION_HEX >= 0x030D0000
  PyObject* found = nullptr;
  PyWeakref_GetRef(reference.ptr(), &found);
  return nb::steal(found);
#else
  return nb::borrow(PyWeakref_GET_OBJECT(reference.ptr()));
#endif
}

// For a callable that, like a function, is a method when it is a class's attribute.
inline constexpr unsigned function_like_flags =
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
    Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION;

inline PyObject* bind_as_method(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

void bind_interpreter(nb::module_& module);

}  // namespace plait

#include "bindings/interpreter.h"

#include <pthread.h>

#include <thread>
#include <utility>

#include "base/error.h"
#include "base/float_mode.h"
#include "base/interrupt.h"
#include "base/process.h"
#include "base/workers.h"
#include "memory/system.h"

namespace plait {
namespace {

thread_local PyThreadState* left_state = nullptr;
std::atomic<int> threads_outside{0};
uint64_t threads_before_fork = 0;
uint64_t forking_thread = 0;
unsigned long main_thread = 0;
nb::handle graph_error, out_of_range;

// At shutdown CPython ends a daemon thread by unwinding its stack, which C++ frames do not
// survive. This stops the thread where it is instead, as CPython 3.14 does.
template <class Call>
[[gnu::noinline]] void outlast_shutdown(Call call) {
  struct Stop {
    bool unwinding = true;
    ~Stop() {
      while (unwinding) pause();
    }
  } stop;
  call();
  stop.unwinding = false;
}

// The count rises while Python is still held, so that it can only fall once a fork has begun.
void leave_python() {
  ++threads_outside;
  left_state = PyEval_SaveThread();
}

void return_to_python() {
  --threads_outside;
  outlast_shutdown([] { PyEval_RestoreThread(std::exchange(left_state, nullptr)); });
}

void before_fork() {
  while (threads_outside > 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
  finish_all_tasks();
  unshare_spill_files();
}

void after_fork_in_child() {
  forking_thread = thread_number();
  threads_before_fork = threads_numbered;
  forget_workers();
  main_thread = PyThread_get_thread_ident();
}

// Python runs signal handlers on its main thread only, so the others need not take the GIL.
void run_signal_handlers() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const WithPython inside;
  const FlushDenormals as_python_has_it(false);
  if (PyErr_CheckSignals() < 0) throw nb::python_error();
}

PyObject* python_type(Fault fault) {
  switch (fault) {
    case Fault::value:
      return PyExc_ValueError;
    case Fault::type:
      return PyExc_TypeError;
    case Fault::index:
      return out_of_range.ptr();
    case Fault::state:
      return graph_error.ptr();
    case Fault::arithmetic:
      return PyExc_FloatingPointError;
    default:
      return PyExc_MemoryError;
  }
}

void raise_error(const Error& error) {
  // A path in the message need not be UTF-8.
  const nb::object text = nb::steal(PyUnicode_DecodeFSDefault(error.what()));
  if (text) PyErr_SetObject(python_type(error.fault), text.ptr());
}

// These errors have several bases, since DyNet's programs catch other types than NumPy's do.
nb::handle add_error(nb::module_& module, const std::string& name, auto... kinds) {
  const nb::tuple bases = nb::make_tuple(nb::handle(kinds)...);
  nb::object type =
      checked(PyErr_NewException(("plait._core." + name).c_str(), bases.ptr(), nullptr));
  module.attr(name.c_str()) = type;
  return type.release();
}

}  // namespace

WithoutPython::WithoutPython(bool worthwhile) : left_(worthwhile && !left_state) {
  if (left_) leave_python();
}

WithoutPython::~WithoutPython() {
  if (left_) return_to_python();
}

WithPython::WithPython() : returned_(left_state != nullptr) {
  if (returned_) return_to_python();
}

WithPython::~WithPython() {
  if (returned_) leave_python();
}

bool lost_in_fork(uint64_t thread) {
  return thread <= threads_before_fork && thread != forking_thread;
}

nb::object call_python(nb::handle function, std::span<PyObject* const> arguments,
                       PyObject* keywords) {
  PyObject* result = nullptr;
  outlast_shutdown([&] {
    result = PyObject_Vectorcall(function.ptr(), arguments.data(), arguments.size(), keywords);
  });
  return checked(result);
}

nb::object this_threads(nb::handle variable) {
  PyObject* found = nullptr;
  if (PyContextVar_Get(variable.ptr(), Py_None, &found) < 0) throw nb::python_error();
  const nb::object entry = nb::steal(found);
  if (!PyTuple_Check(found) || PyTuple_GET_SIZE(found) < 2) return {};
  if (nb::cast<uint64_t>(nb::handle(PyTuple_GET_ITEM(found, 1))) != thread_number()) return {};
  return nb::borrow(PyTuple_GET_ITEM(found, 0));
}

void raise_current_exception() {
  try {
    throw;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const Error& error) {
    raise_error(error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

void bind_interpreter(nb::module_& module) {
  graph_error = add_error(module, "GraphError", PyExc_RuntimeError, PyExc_ValueError);
  out_of_range =
      add_error(module, "OutOfRangeError", PyExc_IndexError, PyExc_ValueError, PyExc_OverflowError);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      raise_error(error);
    }
  });
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  handle_signals = run_signal_handlers;
  pthread_atfork(before_fork, nullptr, after_fork_in_child);
}

}  // namespace plait

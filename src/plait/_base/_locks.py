"""Changing shared state safely while other threads and signal handlers may look at it.

Python runs a signal handler between any two instructions of the main thread. The handler may raise
`KeyboardInterrupt`, or save a checkpoint. It cannot run inside native code, so each change that
must be whole is prepared as a list of native calls, and `commit` makes them all in one go.
"""

import _thread
import contextvars
import itertools
import operator
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from plait import _core

# A native function, followed by its arguments: `(setattr, optimizer, "lr", 0.1)`.
Call: TypeAlias = tuple[Any, ...]
_Result = TypeVar("_Result")


def entered_safely(kind: type[_Result]) -> type[_Result]:
    """For a class with a native `__enter__`, so that `with` cannot enter it and then skip the exit.

    From Python 3.14, a signal handler may raise just after that native call. None runs after a
    property, or after the return from a Python function.
    """
    if sys.version_info >= (3, 14):
        changed: Any = kind
        changed._entered = property(changed.__enter__)
        changed.__enter__ = lambda self: self._entered
    return kind


@entered_safely
class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that can be pickled, and that the child of a fork finds free.

    It inherits native `__enter__` and `__exit__` methods, so an interrupt never leaves it held.
    """

    def __init__(self) -> None:
        _locks.add(self)

    def __reduce__(self) -> tuple[type["Lock"], tuple[()]]:
        return Lock, ()


def commit(calls: Iterable[Call]) -> None:
    """Make the calls as one change, which no signal handler and no `between_commits` sees half of.

    Only the first call may fail, since nothing is undone. Several threads can commit at once.
    """
    thread = _thread.get_ident()
    enter = [(_gate.acquire,), (_committing.add, thread), (_gate.release,)]
    try:
        list(itertools.starmap(operator.call, [*enter, *calls, (_committing.discard, thread)]))
    finally:
        _committing.discard(thread)
    # An example of `plait.map` sees the weights that it has just changed.
    if (example := _core.example_stream.get()) is not None and example[1] == _core.thread_number():
        example[2].see_own_step()


def between_commits(read: Callable[[], _Result]) -> _Result:
    """Call `read` once other threads have finished their commits, and hold back new ones."""
    with _gate:
        while _committing - {_thread.get_ident()}:
            time.sleep(1e-4)
        # A signal handler may have interrupted a trace, in which nothing can be read.
        context = contextvars.copy_context()
        context.run(_core.current_graph.set, None)
        return context.run(read)


def _forget_other_threads() -> None:
    _committing.clear()
    lock: Any
    for lock in list(_locks):
        if not lock._is_owned():
            lock._at_fork_reinit()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_gate = Lock()
_committing: set[int] = set()  # The threads that are inside `commit`.
os.register_at_fork(after_in_child=_forget_other_threads)

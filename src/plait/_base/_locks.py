import os
import threading
import weakref


class Lock:
    """A lock that the child of a fork finds free, whichever thread held it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[type["Lock"], tuple[()]]:
        return Lock, ()


def _free_all() -> None:
    for lock in list(_locks):
        lock._lock = threading.Lock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_free_all)

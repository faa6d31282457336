"""Waking asyncio's tasks from another thread. That is a system call, so one serves many tasks."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from plait._base import Lock

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future


class Waiter(Protocol):
    future: "Future[None] | None"


_due: "dict[AbstractEventLoop, list[Future[None]]]" = {}  # Each of these loops has been told.
_lock = Lock()


def wake(waiters: Iterable[Waiter]) -> None:
    untold = []
    with _lock:
        for waiter in waiters:
            if (future := waiter.future) is None or future.done():
                continue
            if (loop := future.get_loop()) not in _due:
                untold.append(loop)
            _due.setdefault(loop, []).append(future)
        for loop in list(_due) if untold else ():
            if loop.is_closed():
                _due.pop(loop, None)
    for loop in untold:
        try:
            loop.call_soon_threadsafe(_finish, loop)
        except RuntimeError:  # The loop has closed, and nobody waits.
            _due.pop(loop, None)


def _finish(loop: "AbstractEventLoop") -> None:
    with _lock:
        futures = _due.pop(loop, [])
    for future in futures:
        if not future.done():
            future.set_result(None)

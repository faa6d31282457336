"""Threads that do not keep a program from exiting, but get a moment to end when it does.

Python ends a daemon thread by unwinding its stack, which can crash if it is inside a greenlet.
"""

import atexit
import threading
import time
from collections.abc import Callable

_SECONDS_TO_END = 1.0

_stops: dict[threading.Thread, Callable[[], object]] = {}


def daemon(name: str, work: Callable[[], object], stop: Callable[[], object]) -> threading.Thread:
    """A thread that has not been started. `stop` asks `work` to return."""

    def run() -> None:
        _stops[threading.current_thread()] = stop
        try:
            work()
        finally:
            del _stops[threading.current_thread()]

    return threading.Thread(target=run, name=name, daemon=True)


@atexit.register
def _end_all() -> None:
    # The child of a fork has none of its parent's threads.
    running = {thread: stop for thread, stop in _stops.copy().items() if thread.is_alive()}
    for stop in running.values():
        stop()
    deadline = time.monotonic() + _SECONDS_TO_END
    for thread in running:
        thread.join(deadline - time.monotonic())

"""Exchanges in the background.

An interrupt can leave the locks of `concurrent.futures` and `threading.Thread` held, since they
are taken in Python code. So this uses only the client's own lock, and a bare thread.
"""

import _thread
from collections.abc import Callable
from typing import Any, TypeAlias

from plait._base import Array, Lock

Pulled: TypeAlias = dict[Any, Array]  # By table.


class Task:
    """Work that is done under `lock`, by its own thread or by the first that needs it done."""

    def __init__(self, work: Callable[[], Pulled], lock: Lock) -> None:
        self._work, self._lock = work, lock
        self.outcome: Pulled | Exception | None = None

    def start(self) -> None:
        _thread.start_new_thread(self.finish, ())

    def finish(self) -> Pulled | Exception:
        if self.outcome is not None:
            return self.outcome
        with self._lock:
            if self.outcome is None:
                try:
                    self.outcome = self._work()
                except Exception as error:
                    self.outcome = error
            return self.outcome


class Ticket:
    """An exchange that runs in the background. `Client.submit` makes one."""

    def __init__(self, future: Task) -> None:
        self._task, self._collected = future, False

    def done(self) -> bool:
        """Whether `result` would return, or raise, at once."""
        return self._task.outcome is not None

    def result(self) -> dict[Any, Array]:
        """Wait for what was pulled. The client's timeout holds for the exchange itself."""
        outcome = self._task.finish()
        self._collected = True
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

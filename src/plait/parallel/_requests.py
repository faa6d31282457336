"""The queue between a batcher's callers and its threads."""

import contextlib
import contextvars
import itertools
import math
import queue
import threading
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from plait.parallel._runner import Example, release_values
from plait.parallel._stats import BatcherStats, Tally

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future


class Request(Example):
    """An example whose caller waits: a thread on a lock, or a task on a future."""

    __slots__ = ("accepted", "future", "lock")

    accepted: float
    future: "Future[None] | None"
    lock: threading.Lock

    def outcome(self) -> Any:
        if (error := self.take_error()) is None:
            return self.result
        try:
            raise error
        finally:
            del error


class RequestQueue:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._waiting: dict[int, Request] = {}  # By number, and so oldest first.
        self._numbers = itertools.count()
        self._running = self._idle_threads = 0
        self._closed = False
        self._tally = Tally()
        # It is re-entrant because the garbage collector may close a batcher at any moment.
        self._lock = threading.RLock()
        self._arrival = threading.Condition(self._lock)

    def put(self, argument: Any, future: "Future[None] | None") -> Request:
        request = Request(0, argument, contextvars.copy_context())
        request.accepted, request.future = time.perf_counter(), future
        if future is None:
            request.lock = threading.Lock()
            request.lock.acquire()
        with self._lock:
            if self._closed:
                raise RuntimeError("[Batcher] expected an open batcher, got one that is closed")
            if len(self._waiting) >= self._capacity:
                self._tally.outcomes["refused"] += 1
                raise queue.Full(
                    f"[Batcher] expected fewer than {self._capacity} requests in the queue; try "
                    "again later, or raise max_queue"
                )
            request.number = next(self._numbers)
            self._waiting[request.number] = request
            if len(self._waiting) <= self._idle_threads:
                self._arrival.notify()
        return request

    def cancel(self, request: Request) -> None:
        with self._lock:
            request.cancelled = True
            request.take_error()
            if self._waiting.pop(request.number, None) is not None:
                self._tally.outcomes["cancelled"] += 1

    def wait(self) -> bool:
        """Wait for a request. `False` says that the queue is closed and empty."""
        with self._lock:
            self._idle_threads += 1
            self._arrival.wait_for(lambda: self._waiting or self._closed)
            self._idle_threads -= 1
            return bool(self._waiting)

    def take(self, room: int, resumed: int) -> list[Request]:
        """The oldest requests, for a round that has `resumed` others. Idle threads get a share."""
        with self._lock:
            share = math.ceil(len(self._waiting) / (1 + self._idle_threads))
            taken = list(itertools.islice(self._waiting.values(), min(room, share)))
            for request in taken:
                del self._waiting[request.number]
            self._running += len(taken)
            if resumed or taken:
                self._tally.batch_sizes.append(resumed + len(taken))
            if self._waiting and self._idle_threads:
                self._arrival.notify()
        return taken

    def answer(self, requests: list[Request]) -> None:
        """Wake the callers of requests that have ended, and empty the list."""
        if not requests:
            return
        now, outcomes = time.perf_counter(), self._tally.outcomes
        with self._lock:
            self._running -= len(requests)
            for request in requests:
                if request.error is not None:
                    release_values(request.error)
                if request.cancelled:
                    outcomes["cancelled"] += 1
                    request.take_error()
                else:
                    outcomes["completed" if request.error is None else "failed"] += 1
                    self._tally.latencies.append(now - request.accepted)
        # Waking an event loop is a system call, so each is woken once for all its tasks.
        futures: dict[AbstractEventLoop, list[Future[None]]] = defaultdict(list)
        for request in requests:
            if request.future is None:
                request.lock.release()
            else:
                futures[request.future.get_loop()].append(request.future)
        requests.clear()
        for loop, of_loop in futures.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits.
                loop.call_soon_threadsafe(_wake, of_loop)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._arrival.notify_all()

    def stats(self) -> BatcherStats:
        with self._lock:
            return self._tally.stats(len(self._waiting), self._running)


def _wake(futures: "list[Future[None]]") -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)

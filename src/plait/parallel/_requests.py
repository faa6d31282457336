"""The queue between a batcher's callers and its threads."""

import contextlib
import contextvars
import itertools
import math
import os
import queue
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from plait._base import Lock, describe
from plait.parallel._runner import Example, wait_for_the_round
from plait.parallel._stats import BatcherStats, Tally

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

END = object()  # The last thing in a request's inbox.
_MOST_AHEAD = 64  # In pieces.
_MOST_UNREAD = 1 << 16  # Of a stream that cannot pause.


class Request(Example):
    """An example whose caller waits for its `inbox`: a thread on that, or a task on `future`.

    Attributes:
        last_work: What it recorded in its last turn, in multiply-adds.
        work_before: That of its whole graph when the turn began.
    """

    __slots__ = ("accepted", "future", "has_yielded", "inbox", "last_work", "turns", "work_before")

    def __init__(self, argument: Any) -> None:
        super().__init__(0, argument, contextvars.copy_context())
        self.accepted = time.perf_counter()
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.future: Future[None] | None = None
        self.last_work, self.turns, self.has_yielded = 0, 0, False

    def run(self, function: Callable[[Any], Any]) -> None:
        self.work_before = self.graph._work()
        super().run(function)

    def outcome(self) -> Any:
        if (error := self.take_error()) is None:
            return self.result
        try:
            raise error
        finally:
            del error


class StreamRequest(Request):
    """Its function gives an iterator, whose pieces go to the inbox as they come.

    Attributes:
        is_aside: It has paused because its reader is far behind, and gets no turns.
    """

    __slots__ = ("_pieces_in_turn", "_turn", "is_aside")

    def __init__(self, argument: Any) -> None:
        super().__init__(argument)
        self.is_aside = False
        self._pieces_in_turn = self._turn = 0

    @property
    def can_go_on(self) -> bool:
        return self.cancelled or self.inbox.qsize() <= _MOST_AHEAD // 2

    def run(self, function: Callable[[Any], Any]) -> None:
        super().run(function)
        pieces, self.result = self.result, None
        if not isinstance(pieces, Iterator):
            raise TypeError(
                f"[stream] expected a function that yields, got one that returned "
                f"{describe(pieces)}; call the batcher itself for that"
            )
        try:
            while not self.cancelled and self._hand_over(next(pieces, END)):
                self._let_others_run()
        finally:
            if close := getattr(pieces, "close", None):
                close()

    def _hand_over(self, piece: object) -> bool:
        if piece is END or self.cancelled:
            return False
        self.inbox.put(piece)
        self.has_yielded = True
        if self.future is not None:
            _wake([self])
        return True

    def _let_others_run(self) -> None:
        """The next read ends the turn. This does, if there may be none, or the reader is behind."""
        self._pieces_in_turn = self._pieces_in_turn + 1 if self._turn == self.turns else 1
        self._turn, unread = self.turns, self.inbox.qsize()
        if unread < _MOST_AHEAD and self._pieces_in_turn < _MOST_AHEAD:
            return
        self.end_turn()  # This may wait for others, and must not be set aside meanwhile.
        self.is_aside = unread >= _MOST_AHEAD
        wait_for_the_round()
        has_paused, self.is_aside = not self.is_aside, False
        if not has_paused and unread > _MOST_UNREAD:
            cause = self.changed or "a mode of PyTorch"
            raise RuntimeError(
                f"[stream] expected a reader that keeps up, got one that is {unread:,} pieces "
                f"behind. The function cannot wait for it, since it has changed {cause}; keep "
                "state in local variables, and yield outside such modes"
            )


_Request = TypeVar("_Request", bound=Request)


class RequestQueue:
    def __init__(self, capacity: int) -> None:
        self.threads: list[threading.Thread] = []
        self._capacity, self._process = capacity, os.getpid()
        self._waiting: OrderedDict[int, Request] = OrderedDict()  # By number, and so oldest first.
        self._aside: set[StreamRequest] = set()
        self._numbers = itertools.count()
        self._running = self._idle_threads = 0
        self._closed = self._abandoned = False
        self._tally = Tally()
        # It is re-entrant because the garbage collector may close a batcher, or cancel a stream,
        # at any moment.
        self._lock = threading.RLock()
        self._arrival, self._progress = (threading.Condition(self._lock) for _ in range(2))

    # For callers.

    def put(self, request: _Request) -> _Request:
        self._check_caller()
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

    def receive(self, request: Request, seconds: float | None) -> Any:
        """The next thing in its inbox. Whatever ends the wait before that cancels the request."""
        try:
            if request.inbox.empty():
                self._check_caller()
            return request.inbox.get(timeout=seconds)
        except queue.Empty:
            self.cancel(request)
            raise _timed_out(seconds) from None
        except BaseException:
            self.cancel(request)
            raise

    async def areceive(self, request: Request, seconds: float | None) -> Any:
        import asyncio  # It is slow to import, and `plait.map` has no need of it.

        try:
            while request.inbox.empty():
                self._check_caller()
                future = request.future = asyncio.get_running_loop().create_future()
                if not request.inbox.empty():
                    break
                if seconds is None:
                    await future
                elif not (await asyncio.wait([future], timeout=seconds))[0]:
                    raise _timed_out(seconds)
        except BaseException:
            self.cancel(request)
            raise
        return request.inbox.get()

    def cancel(self, request: Request) -> None:
        if request.cancelled or sys.is_finalizing() or os.getpid() != self._process:
            return
        with self._lock:
            request.cancelled = True
            request.take_error()
            if self._waiting.pop(request.number, None) is not None:
                self._tally.outcomes["cancelled"] += 1
                self._progress.notify_all()
            elif request in self._aside:
                self._arrival.notify_all()
        with contextlib.suppress(queue.Empty):
            while True:  # Unread pieces may be large.
                request.inbox.get_nowait()
        request.inbox.put(END)
        _wake([request])

    def wake_threads(self) -> None:
        with self._lock:
            self._arrival.notify_all()

    def close(self) -> None:
        if os.getpid() == self._process:
            self._closed = True
            self.wake_threads()

    def abandon(self) -> None:
        """The program is exiting, so its threads need not wait for streams' readers."""
        self._abandoned = True
        self.close()

    def join(self) -> None:
        """After `close`: wait until every request has ended, or waits for its reader."""
        if os.getpid() != self._process or threading.current_thread() in self.threads:
            return
        with self._lock:
            while self._waiting or self._running > sum(not r.can_go_on for r in self._aside):
                self._progress.wait()
            threads = [] if self._running else self.threads
        for thread in threads:
            thread.join()

    def stats(self) -> BatcherStats:
        with self._lock:
            return self._tally.stats(len(self._waiting), self._running)

    # For the batcher's threads.

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def wait(self, aside: Collection[StreamRequest]) -> bool:
        """Wait for a request, or for one of these streams' readers. `False` says to end."""

        def has_work() -> bool:
            return bool(self._waiting) or any(request.can_go_on for request in aside)

        def is_over() -> bool:
            return self._closed and not has_work() and (self._abandoned or not aside)

        with self._lock:
            self._idle_threads += 1
            self._arrival.wait_for(lambda: has_work() or is_over())
            self._idle_threads -= 1
            return not is_over()

    def take(self, room: int) -> Iterator[Request]:
        """The oldest requests, each taken when it is asked for. Idle threads get a share."""
        share = min(room, math.ceil(len(self._waiting) / (1 + self._idle_threads)))
        for _ in range(share):
            with self._lock:
                if not self._waiting:
                    return
                request = self._waiting.popitem(last=False)[1]
                self._running += 1
            yield request

    def count_round(self, turns: int) -> None:
        with self._lock:
            if turns:
                self._tally.batch_sizes.append(turns)
            if self._waiting and self._idle_threads:
                self._arrival.notify()

    def note_aside(self, request: StreamRequest) -> None:
        """Its `is_aside` has changed."""
        with self._lock:
            (self._aside.add if request.is_aside else self._aside.remove)(request)
            self._progress.notify_all()

    def answer(self, requests: list[Request]) -> None:
        """Wake the callers of requests that have ended, and empty the list."""
        if not requests:
            return
        now, outcomes = time.perf_counter(), self._tally.outcomes
        with self._lock:
            self._running -= len(requests)
            for request in requests:
                if request.cancelled:
                    outcomes["cancelled"] += 1
                    request.take_error()
                else:
                    outcomes["completed" if request.error is None else "failed"] += 1
                    self._tally.latencies.append(now - request.accepted)
                request.inbox.put(END)
            if self._closed:
                self._progress.notify_all()
        _wake(requests)
        requests.clear()

    def _check_caller(self) -> None:
        """Refuse the calls that would wait for ever."""
        if os.getpid() != self._process:
            raise RuntimeError(
                "[Batcher] expected a call from the process that made it, got one from a fork, "
                "which has none of its threads; make the batcher after forking"
            )
        if threading.current_thread() in self.threads:
            raise RuntimeError(
                "[Batcher] expected a call from outside, got one from its own function; call the "
                "function directly, or use plait.map"
            )


def _timed_out(seconds: float | None) -> TimeoutError:
    return TimeoutError(f"[Batcher] expected an answer within {seconds:g} seconds, got none")


_due: "dict[AbstractEventLoop, list[Future[None]]]" = {}  # Each of these loops has been told.
_due_lock = Lock()


def _wake(requests: Iterable[Request]) -> None:
    """Wake their tasks from another thread. That is a system call, so one serves many tasks."""
    untold = []
    with _due_lock:
        for request in requests:
            if (future := request.future) is None or future.done():
                continue
            if (loop := future.get_loop()) not in _due:
                untold.append(loop)
            _due.setdefault(loop, []).append(future)
        for loop in list(_due) if untold else ():
            if loop.is_closed():
                _due.pop(loop, None)
    for loop in untold:
        try:
            loop.call_soon_threadsafe(_finish_futures, loop)
        except RuntimeError:  # The loop has closed, and nobody waits.
            _due.pop(loop, None)


def _finish_futures(loop: "AbstractEventLoop") -> None:
    with _due_lock:
        futures = _due.pop(loop, [])
    for future in futures:
        if not future.done():
            future.set_result(None)

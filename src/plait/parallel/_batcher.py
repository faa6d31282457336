import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Generic, Self, TypeVar, cast

from plait import memory
from plait._base import real_number, whole_number
from plait.engine.internal import Precision
from plait.parallel._daemons import daemon
from plait.parallel._requests import Request, RequestQueue
from plait.parallel._runner import (
    Runner,
    Work,
    check_function,
    graph_options,
    new_graph,
    stream_for,
    thread_count,
)
from plait.parallel._stats import BatcherStats

_Example = TypeVar("_Example")
_Result = TypeVar("_Result")


class Batcher(Generic[_Example, _Result]):
    """Serves `function` to any number of threads and tasks, and batches their calls as they come.

    `function` handles one example, as for `map`, and runs without gradients on the batcher's own
    threads. A request starts as soon as there is room, and never waits for company. It sees one
    version of the weights, no older than the request. Its errors reach only its own caller.

    Use it in a `with` or `async with` block, or call `close`.

    Args:
        max_batch: How many requests run together on each thread.
        max_queue: How many more may wait. Beyond that, a call raises `queue.Full` at once.
        threads: How many batches run at once.
        train, seed, device, pool, precision: As for `Graph`. A request's random numbers depend on
            the seed and on how many requests were accepted before it.
    """

    def __init__(
        self,
        function: Callable[[_Example], _Result],
        *,
        max_batch: int = 64,
        max_queue: int = 1024,
        threads: int = 1,
        train: bool = False,
        seed: int | None = None,
        device: str | None = None,
        pool: memory.Pool | None = None,
        precision: Precision = "float32",
    ) -> None:
        check_function("Batcher", function)
        if inspect.iscoroutinefunction(function):
            raise TypeError("[Batcher] expected a plain function, got an async one")
        size = whole_number("Batcher", "a batch size", max_batch, least=1)
        self._queue = RequestQueue(whole_number("Batcher", "a queue size", max_queue, least=1))
        options = graph_options("Batcher", train, False, device, pool, precision)
        new_graph(options)  # Bad options are refused here, and not at each request.
        threads = thread_count("Batcher", threads)
        work = Work(function, size, threads, options, stream_for("Batcher", seed))
        # The threads do not refer to the batcher, so one that is dropped is closed too.
        self._threads = [
            daemon(f"plait.Batcher-{n}", partial(_serve, self._queue, work), self._queue.close)
            for n in range(threads)
        ]
        weakref.finalize(self, self._queue.close).atexit = False
        self._process = os.getpid()
        for thread in self._threads:
            thread.start()

    def __call__(self, example: _Example, *, timeout: float | None = None) -> _Result:
        """`function(example)`, from any thread. In a coroutine, use `acall`.

        Args:
            timeout: After this many seconds, cancel the request and raise `TimeoutError`.
        """
        seconds = -1.0 if timeout is None else _seconds(timeout)
        self._check_caller()
        request = self._queue.put(example, None)
        try:
            if not request.lock.acquire(timeout=seconds):
                raise _timed_out(seconds)
        except BaseException:
            self._queue.cancel(request)
            raise
        return cast(_Result, request.outcome())

    async def acall(self, example: _Example, *, timeout: float | None = None) -> _Result:
        """The same call, for asyncio. Cancelling the task cancels the request."""
        import asyncio  # It is slow to import, and `plait.map` has no need of it.

        seconds = None if timeout is None else _seconds(timeout)
        self._check_caller()
        answered = asyncio.get_running_loop().create_future()
        request = self._queue.put(example, answered)
        try:
            if seconds is None:
                await answered
            elif not (await asyncio.wait([answered], timeout=seconds))[0]:
                raise _timed_out(seconds)
        except BaseException:
            self._queue.cancel(request)
            raise
        return cast(_Result, request.outcome())

    def stats(self) -> BatcherStats:
        """The length of the queue, counts of requests, batch sizes and latencies."""
        return self._queue.stats()

    def close(self) -> None:
        """Refuse new requests, and wait until those that were accepted have their answers."""
        if os.getpid() != self._process:
            return
        self._queue.close()
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    async def aclose(self) -> None:
        """As `close`, without blocking the event loop."""
        import asyncio

        self._queue.close()
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _check_caller(self) -> None:
        """Refuse the calls that would wait for ever."""
        if os.getpid() != self._process:
            raise RuntimeError(
                "[Batcher] expected a call from the process that made it, got one from a fork, "
                "which has none of its threads; make the batcher after forking"
            )
        if threading.current_thread() in self._threads:
            raise RuntimeError(
                "[Batcher] expected a call from outside, got one from its own function; call the "
                "function directly, or use plait.map"
            )


def _seconds(timeout: float) -> float:
    return min(real_number("Batcher", "a timeout", timeout), threading.TIMEOUT_MAX)


def _timed_out(seconds: float) -> TimeoutError:
    return TimeoutError(f"[Batcher] expected an answer within {seconds:g} seconds, got none")


def _serve(requests: RequestQueue, work: Work) -> None:
    """One thread's work."""
    ended: list[Request] = []
    runner = Runner(work, ended.append, threading.Event())
    with contextlib.closing(runner):
        while runner.running or requests.wait():
            runner.resume()
            requests.answer(ended)
            runner.start(requests.take(runner.room, runner.running))
            try:
                runner.compute()
            except BaseException:
                # Each request that needs the failed work meets the error again when it reads.
                runner.retire_graph()
            if not runner.running:
                runner.retire_graph()  # An idle batcher must not hold on to old weights.
            requests.answer(ended)

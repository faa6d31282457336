import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, Self, TypeVar, cast

from plait import memory
from plait._base import real_number, whole_number
from plait.engine.internal import Precision
from plait.parallel._daemons import daemon
from plait.parallel._readers import AsyncReader, Reader
from plait.parallel._requests import Request, RequestQueue, StreamRequest
from plait.parallel._runner import (
    Work,
    check_function,
    graph_options,
    new_graph,
    stream_for,
    thread_count,
)
from plait.parallel._serving import serve
from plait.parallel._stats import BatcherStats

_Example = TypeVar("_Example")
_Result = TypeVar("_Result", covariant=True)
_Piece = TypeVar("_Piece")


class Batcher(Generic[_Example, _Result]):
    """Serves `function` to any number of threads and tasks, and batches their calls as they come.

    `function` handles one example, as for `map`, and runs without gradients on the batcher's own
    threads. A request starts as soon as there is room, and never waits for company. It sees one
    version of the weights, no older than the request. Its errors reach only its own caller.
    A function that yields is served by `stream` and `astream`.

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
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("[Batcher] expected a plain function, got an async one")
        self._yields = inspect.isgeneratorfunction(function)
        size = whole_number("Batcher", "a batch size", max_batch, least=1)
        self._queue = RequestQueue(whole_number("Batcher", "a queue size", max_queue, least=1))
        options = graph_options("Batcher", train, False, device, pool, precision)
        new_graph(options)  # Bad options are refused here, and not at each request.
        threads = thread_count("Batcher", threads)
        work = Work(function, size, threads, options, stream_for("Batcher", seed))
        # The threads do not refer to the batcher, so one that is dropped is closed too.
        self._queue.threads = [
            daemon(f"plait.Batcher-{n}", partial(serve, self._queue, work), self._queue.abandon)
            for n in range(threads)
        ]
        weakref.finalize(self, self._queue.close).atexit = False
        for thread in self._queue.threads:
            thread.start()

    def __call__(self, example: _Example, *, timeout: float | None = None) -> _Result:
        """`function(example)`, from any thread. In a coroutine, use `acall`.

        Args:
            timeout: After this many seconds, cancel the request and raise `TimeoutError`.
        """
        seconds, request = _seconds(timeout), self._request(example)
        self._queue.receive(request, seconds)
        return cast(_Result, request.outcome())

    async def acall(self, example: _Example, *, timeout: float | None = None) -> _Result:
        """The same call, for asyncio. Cancelling the task cancels the request."""
        seconds, request = _seconds(timeout), self._request(example)
        await self._queue.areceive(request, seconds)
        return cast(_Result, request.outcome())

    def stream(
        self: "Batcher[_Example, Iterator[_Piece]]",
        example: _Example,
        *,
        timeout: float | None = None,
    ) -> Reader[_Piece]:
        """An iterator over what `function(example)` yields. In a coroutine, use `astream`.

        The request is made at once. It runs at most 64 pieces ahead of its reader, and then gives
        up its place in the batch until the reader has caught up. Closing or dropping the iterator
        cancels it. An error is raised after the pieces that came before it.

        Args:
            timeout: If a piece is this many seconds late, cancel and raise `TimeoutError`.
        """
        seconds = _seconds(timeout)
        return Reader(self._queue, self._queue.put(StreamRequest(example)), seconds)

    def astream(
        self: "Batcher[_Example, Iterator[_Piece]]",
        example: _Example,
        *,
        timeout: float | None = None,
    ) -> AsyncReader[_Piece]:
        """The same stream, for `async for`. Cancelling the task that waits cancels the request."""
        seconds = _seconds(timeout)
        return AsyncReader(self._queue, self._queue.put(StreamRequest(example)), seconds)

    def stats(self) -> BatcherStats:
        """The length of the queue, counts of requests, batch sizes and latencies."""
        return self._queue.stats()

    def close(self) -> None:
        """Refuse new requests, and wait until those that were accepted have their answers.

        It does not wait for a stream that waits for its reader. That can still be read to its end.
        """
        self._queue.close()
        self._queue.join()

    async def aclose(self) -> None:
        """As `close`, without blocking the event loop."""
        import asyncio  # It is slow to import, and `plait.map` has no need of it.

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

    def _request(self, example: _Example) -> Request:
        if self._yields:
            raise TypeError(
                "[Batcher] expected a function that returns its answer, got one that yields; use "
                "batcher.stream(example) or astream"
            )
        return self._queue.put(Request(example))


def _seconds(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    return min(real_number("Batcher", "a timeout", timeout), threading.TIMEOUT_MAX)

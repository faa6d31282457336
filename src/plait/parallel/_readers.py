"""The iterators that `Batcher.stream` and `astream` give."""

from typing import Any, Generic, Self, TypeVar, cast

from plait.parallel._requests import END, RequestQueue, StreamRequest

_Piece = TypeVar("_Piece", covariant=True)


class _Reading(Generic[_Piece]):
    """It is no generator, since one that is dropped before its first piece cleans nothing up."""

    def __init__(self, queue: RequestQueue, request: StreamRequest, seconds: float | None) -> None:
        self._queue, self._request, self._seconds = queue, request, seconds

    def __del__(self) -> None:
        self._queue.cancel(self._request)

    def _piece(self, received: Any, stop: type[Exception]) -> _Piece:
        request = self._request
        if received is END or request.cancelled:
            request.inbox.put(END)  # For the next call.
            request.outcome()
            raise stop
        if request.is_aside and request.can_go_on:
            self._queue.wake_threads()
        return cast(_Piece, received)


class Reader(_Reading[_Piece]):
    """The pieces of one request."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Piece:
        return self._piece(self._queue.receive(self._request, self._seconds), StopIteration)

    def close(self) -> None:
        """Cancel the request. The batcher closes its generator."""
        self._queue.cancel(self._request)


class AsyncReader(_Reading[_Piece]):
    """The pieces of one request, for asyncio."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _Piece:
        received = await self._queue.areceive(self._request, self._seconds)
        return self._piece(received, StopAsyncIteration)

    async def aclose(self) -> None:
        """Cancel the request. The batcher closes its generator."""
        self._queue.cancel(self._request)

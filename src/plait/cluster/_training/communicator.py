"""The exchanges between ranks, built on MPI's non-blocking calls.

A blocking call would ignore Ctrl-C, and wait for ever for a rank that has failed. MPI's counts are
32-bit, so large arrays travel in pieces.
"""

import contextlib
import itertools
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from plait._base import Array

_T = TypeVar("_T")

_SPIN_SECONDS = 0.02
_LONGEST_SLEEP_SECONDS = 0.01
_PIECE_BYTES = 1 << 30
_MOST_SUMMED_AT_ONCE = 1 << 24  # Elements, which bounds the scratch space.
_SMALL_BYTES = 1 << 14  # Up to here, the number of messages matters more than their size.
_FAILED = -1


class OtherRankError(RuntimeError):
    """An operation cannot finish because of an error on another rank."""


class Communicator:
    """All ranks must call the same methods in the same order.

    Args:
        mpi: An MPI communicator that nothing else uses.
        pause: Sleeps for up to the given seconds, and raises if a rank has given up.
    """

    def __init__(self, mpi: Any, pause: Callable[[float], None]) -> None:
        self._mpi, self._pause = mpi, pause
        self.rank: int = mpi.rank
        self.size: int = mpi.size
        self._others = [(self.rank + offset) % self.size for offset in range(1, self.size)]
        # MPI may still use the arrays of an exchange that was interrupted, so they are kept here.
        self._in_flight: list[object] = []

    @property
    def interrupted(self) -> bool:
        """Whether an exchange was left unfinished. No other can follow it."""
        return bool(self._in_flight)

    def barrier(self) -> None:
        self.count(0)

    def count(self, number: int) -> int:
        """The sum of every rank's `number`, which is not negative."""
        return sum(self._share_numbers(number))

    def broadcast(self, value: _T) -> _T:
        """Rank 0's value."""
        data = pickle.dumps(value, protocol=5) if self.rank == 0 else b""
        received = self._share_bytes(data, self._broadcast_bytes)
        return pickle.loads(received[0].data)  # type: ignore[no-any-return]

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value."""
        received = self._share_bytes(pickle.dumps(value, protocol=5), self._gather_bytes)
        return [pickle.loads(data.data) for data in received]

    def broadcast_array(self, array: Array) -> None:
        """Overwrite a contiguous array with rank 0's."""
        self.barrier()
        self._broadcast(array)

    def raise_on_all(self, error: Exception, operation: str) -> None:
        """The others raise `OtherRankError` in their next call of one of the methods above."""
        self.gather_rows(np.array([_FAILED]))
        self._share_causes(f"rank {self.rank} failed in {operation} with {summary(error)}")

    def gather_rows(self, row: Array) -> Array:
        """Every rank's small array, stacked. It sleeps while it waits for a rank that is late."""
        rows = np.empty((self.size, *row.shape), row.dtype)
        with self._using(row, rows):
            self._wait(self._mpi.Iallgather(row, rows), may_sleep=True)
        return rows

    def concatenate(self, mine: Array, counts: Sequence[int]) -> Array:
        """Every rank's vector, end to end. `counts` has their lengths."""
        whole = np.empty(sum(counts), mine.dtype)
        parts = split(whole, counts)
        parts[self.rank][:] = mine
        self._all_to_all([mine] * self.size, parts)
        return whole

    @np.errstate(all="ignore")  # The optimizer refuses a sum that is not finite, on every rank.
    def sum_in_place(self, vector: Array) -> None:
        """Each element is summed on one rank and copied from there, so all get the same bits."""
        for start in range(0, vector.size, _MOST_SUMMED_AT_ONCE):
            block = vector[start : start + _MOST_SUMMED_AT_ONCE]
            if block.nbytes * (self.size - 1) <= _SMALL_BYTES:
                block[:] = self.gather_rows(block).sum(0)  # Every rank adds in the same order.
                continue
            shares = np.array_split(block, self.size)
            own = shares[self.rank]
            terms = np.empty((self.size - 1, own.size), own.dtype)
            self._all_to_all(shares, [*terms[: self.rank], own, *terms[self.rank :]])
            for term in terms:
                own += term
            self._all_to_all([own] * self.size, shares)

    def _share_numbers(self, number: int) -> list[int]:
        numbers: list[int] = self.gather_rows(np.array([number], np.int64)).ravel().tolist()
        if _FAILED in numbers:
            raise OtherRankError(f"[cluster] {self._share_causes('')}")
        return numbers

    def _share_causes(self, cause: str) -> str:
        return next(filter(None, self.gather(cause)))

    def _share_bytes(
        self, data: bytes, share: Callable[[Array, list[int]], list[Array]]
    ) -> list[Array]:
        sizes = self._share_numbers(len(data))
        with self._using(data):  # From here on the others expect the bytes, whatever goes wrong.
            return share(np.frombuffer(data, np.uint8), sizes)

    def _broadcast_bytes(self, data: Array, sizes: list[int]) -> list[Array]:
        data = data if self.rank == 0 else np.empty(sizes[0], np.uint8)
        self._broadcast(data)
        return [data]

    def _gather_bytes(self, data: Array, sizes: list[int]) -> list[Array]:
        return split(self.concatenate(data, sizes), sizes)

    def _broadcast(self, array: Array) -> None:
        with self._using(array):
            for piece in _pieces(array):
                self._wait(self._mpi.Ibcast(piece))

    def _all_to_all(self, sent: Sequence[Array], received: Sequence[Array]) -> None:
        """Both have an array for each rank. This rank's own are not used."""
        mpi, others = self._mpi, self._others
        with self._using(sent, received):
            requests = [mpi.Irecv(p, rank) for rank in others for p in _pieces(received[rank])]
            requests += [mpi.Isend(p, rank) for rank in others for p in _pieces(sent[rank])]
            for request in requests:
                self._wait(request)

    @contextlib.contextmanager
    def _using(self, *arrays: object) -> Iterator[None]:
        self._in_flight.append(arrays)
        yield
        self._in_flight.pop()  # An exception skips this on purpose.

    def _wait(self, request: Any, may_sleep: bool = False) -> None:
        """MPI moves data only while it is polled, so a large transfer must not sleep."""
        start = time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - start) > _SPIN_SECONDS:
                self._pause(min(waited / 100, _LONGEST_SLEEP_SECONDS) if may_sleep else 0)


def split(vector: Array, sizes: Sequence[int]) -> list[Array]:
    edges = itertools.accumulate(sizes, initial=0)
    return [vector[start:stop] for start, stop in itertools.pairwise(edges)]


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:500]}".removesuffix(": ")


def _pieces(array: Array) -> list[Array]:
    vector, step = array.reshape(-1), _PIECE_BYTES // array.itemsize
    return [vector[start : start + step] for start in range(0, vector.size, step)]

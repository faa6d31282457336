"""The exchanges between ranks, built on MPI's non-blocking calls.

A blocking call would ignore Ctrl-C, and wait for ever for a rank that has failed. MPI's counts are
32-bit, so large arrays travel in pieces. MPI neither encrypts nor authenticates, so each pickle is
signed with the job's secret, and is read only if the signature holds.
"""

import contextlib
import hmac
import itertools
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from plait._base import Array

_T = TypeVar("_T")

SECRET_VARIABLE = "PLAIT_SECRET"
_SIGNATURE_BYTES = 32
_SPIN_SECONDS = 0.02
_LONGEST_SLEEP_SECONDS = 0.01
_PIECE_BYTES = 1 << 30
_MOST_SUMMED_AT_ONCE = 1 << 24  # Elements, which bounds the scratch space.
_SMALL_BYTES = 1 << 14  # Up to here, the number of messages matters more than their size.
_FAILED = -1


class OtherRankError(RuntimeError):
    """An operation cannot finish because of an error on another rank."""


class DisagreementError(RuntimeError):
    """The ranks differ where one process could not. All raise it at once, and so stay in step."""


class Communicator:
    """All ranks must call the same methods in the same order.

    Args:
        mpi: An MPI communicator that nothing else uses.
        pause: Sleeps for up to the given seconds, and raises if a rank has given up.
        secret: Known to the job's ranks alone.
    """

    def __init__(self, mpi: Any, pause: Callable[[float], None], secret: bytes) -> None:
        self._mpi, self._pause, self._secret = mpi, pause, secret
        self._exchanges = 0  # Of pickles. It is signed too, so that none can be sent again.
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

    def broadcast(self, value: _T, source: int = 0) -> _T:
        """The value of the rank `source`."""
        data = self._signed(value) if self.rank == source else b""
        with self._sharing(data) as sizes:
            received = np.frombuffer(data, np.uint8) if data else np.empty(sizes[source], np.uint8)
            self._broadcast(received, source)
        return self._verified(received, source)  # type: ignore[no-any-return]

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value."""
        with self._sharing(data := self._signed(value)) as sizes:
            received = split(self.concatenate(np.frombuffer(data, np.uint8), sizes), sizes)
        return [self._verified(data, rank) for rank, data in enumerate(received)]

    def broadcast_arrays(self, arrays: Sequence[Array], source: int) -> list[Array]:
        """The arrays of the rank `source`, with fewer copies than `broadcast` makes."""
        types = self.broadcast([(array.shape, array.dtype) for array in arrays], source)
        if self.rank == source:
            received = [np.array(array, order="C") for array in arrays]
        else:
            received = [np.empty(*array_type) for array_type in types]
        self.barrier()  # A rank may have had no room.
        for array in received:
            self._broadcast(array, source)
        return received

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

    @contextlib.contextmanager
    def _sharing(self, data: bytes) -> Iterator[list[int]]:
        """Yields the size of each rank's data."""
        sizes = self._share_numbers(len(data))
        self._exchanges += 1
        with self._using(data):  # From here on the others expect the bytes, whatever goes wrong.
            yield sizes

    def _signed(self, value: object) -> bytes:
        data = pickle.dumps(value, protocol=5)
        return self._signature(data, self.rank, self._exchanges + 1) + data

    def _verified(self, received: Array, sender: int) -> Any:
        signature, data = received[:_SIGNATURE_BYTES], received[_SIGNATURE_BYTES:].data
        if not hmac.compare_digest(signature.data, self._signature(data, sender, self._exchanges)):
            raise ConnectionError(
                f"[cluster] expected a value that rank {sender} had signed, got one that was "
                "changed or made up on the way"
            )
        return pickle.loads(data)

    def _signature(self, data: bytes | memoryview, sender: int, exchange: int) -> bytes:
        signature = hmac.new(self._secret, b"%d %d " % (sender, exchange), "sha256")
        signature.update(data)
        return signature.digest()

    def _broadcast(self, array: Array, source: int) -> None:
        with self._using(array):
            for piece in _pieces(array):
                self._wait(self._mpi.Ibcast(piece, source))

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

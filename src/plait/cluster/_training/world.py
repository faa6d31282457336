"""Keeps the ranks of a job synchronized, even when some have more batches than others.

Before any collective operation, the ranks all-gather a request that says which operation each one
wants. If any rank wants an optimizer step, all ranks take that step, the others with an empty
gradient, and then they exchange requests again. So a rank with extra batches never hangs.

An error in a collective operation is raised on every rank, and the job can go on. That is not
possible in the middle of a step or a transfer. There the rank gives up: it makes no more MPI calls,
and the launcher tells the others, who raise in place of waiting for it.
"""

import dataclasses
import enum
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from plait._base import Array
from plait.cluster._training.communicator import Communicator, OtherRankError, summary
from plait.engine import Gradients
from plait.optim.internal import NonFiniteGradientError

_T = TypeVar("_T")


class Operation(enum.IntEnum):
    """The collective operations that a rank can request."""

    STEP = enum.auto()
    END_OF_SHARD = enum.auto()
    DISTRIBUTE = enum.auto()
    BARRIER = enum.auto()
    BROADCAST = enum.auto()
    GATHER = enum.auto()
    EXIT = enum.auto()

    @property
    def label(self) -> str:
        return f"{self.name.lower()}()"


@dataclasses.dataclass(frozen=True)
class _Agreed:
    """An error that all ranks know of, so they are still in step after it."""

    error: Exception


class Replica(Protocol):
    """One rank's copy of a distributed optimizer."""

    @property
    def rate(self) -> float: ...

    def step_together(self, gradients: Gradients, rate: float, contributors: list[int]) -> None:
        """`contributors` are the ranks that asked for this step, and `rate` is the first one's."""

    def catch_up(self) -> None:
        """Fetch any newer weights. It is called when no rank is in a step."""

    def close(self) -> None:
        """Called once every rank's script has ended."""


class Launcher(Protocol):
    """A rank's link to `plait run`, which does not depend on MPI."""

    def give_up(self, cause: str) -> None:
        """Tell the other ranks that this one will join them no more."""

    def pause(self, seconds: float) -> None:
        """Sleep for up to `seconds`. Raises `OtherRankError` if another rank has given up."""


class World:
    """All the ranks of a job, as in MPI's `COMM_WORLD`.

    Attributes:
        broken: This rank is in an operation, or has given up in one. No other can start.
    """

    def __init__(self, mpi: Any, launcher: Launcher) -> None:
        self.comm = Communicator(mpi, launcher.pause)
        self.replicas: list[Replica] = []
        self.training_thread: int | None = None
        self.broken = False
        self._launcher = launcher
        self._lock = threading.RLock()

    def step(self, replica: Replica, gradients: Gradients) -> None:
        number = self.replicas.index(replica)
        request = np.array([Operation.STEP, number, replica.rate], float)
        self._guard(Operation.STEP, lambda: self._step(request, gradients))

    def collective(self, operation: Operation, action: Callable[[], _T]) -> _T:
        """Join the other ranks' steps until all request `operation`, and then call `action`."""
        return self._guard(operation, lambda: self._collective(operation, action))

    def _guard(self, operation: Operation, exchange: Callable[[], _T | _Agreed]) -> _T:
        """Any exception from `exchange` leaves the ranks out of step, so this one gives up."""
        if current_world() is not self:
            raise RuntimeError(
                f"[cluster] expected {operation.label} to be called by rank {self.comm.rank} "
                "itself, got a process that it started"
            )
        with self._lock:
            if self.broken:
                raise RuntimeError(
                    "[cluster] this rank was interrupted while it worked with the others, "
                    "and cannot rejoin them"
                )
            try:
                self.broken = True
                result = exchange()
                self.broken = False
            except BaseException as error:
                self._launcher.give_up(f"failed in {operation.label} with {summary(error)}")
                raise
        if isinstance(result, _Agreed):
            raise result.error
        return result

    def _step(self, request: Array, gradients: Gradients) -> _Agreed | None:
        while True:
            number, refusal = self._take_step(
                self.comm.gather_rows(request), int(request[1]), gradients
            )
            if number == request[1]:
                return refusal

    def _collective(self, operation: Operation, action: Callable[[], _T]) -> _T | _Agreed:
        while True:
            requests = self.comm.gather_rows(np.array([operation, 0, 0], float))
            operations = [int(requested) for requested in requests[:, 0]]
            if Operation.STEP in operations:
                self._take_step(requests)
            elif Operation.END_OF_SHARD in operations:
                # A rank that broke out of its `shard` loop never requests END_OF_SHARD. It waits
                # in its next operation until the others have finished their loops.
                self._catch_up()
                if operation is Operation.END_OF_SHARD:
                    return action()
            else:
                break
        if len(set(operations)) > 1:
            return _Agreed(RuntimeError(_disagreement(operations)))
        try:
            if operation is not Operation.EXIT:
                self._catch_up()
            result = action()
            self.comm.barrier()  # This is where a rank learns of an error after the last exchange.
        except Exception as error:
            if self.comm.interrupted:
                raise
            if not isinstance(error, OtherRankError):
                self.comm.raise_on_all(error, operation.label)
            return _Agreed(error)
        return result

    def _catch_up(self) -> None:
        for replica in self.replicas:
            replica.catch_up()

    def _take_step(
        self, requests: Array, own: int | None = None, gradients: Gradients | None = None
    ) -> tuple[int, _Agreed | None]:
        """Step the lowest-numbered optimizer that any rank has requested. Returns its number.

        `requests` has a row for each rank: its operation, its optimizer and its learning rate.
        """
        stepping: Array = requests[:, 0] == Operation.STEP
        number = int(requests[stepping, 1].min())
        ranks = np.flatnonzero(stepping & (requests[:, 1] == number)).tolist()
        share = gradients if gradients is not None and number == own else Gradients()
        try:
            self.replicas[number].step_together(share, float(requests[ranks[0], 2]), ranks)
        except NonFiniteGradientError as error:  # No rank has changed a weight, so all can go on.
            return number, _Agreed(error)
        return number, None


def _disagreement(operations: list[int]) -> str:
    other = next(rank for rank, operation in enumerate(operations) if operation != operations[0])
    first, second = (
        "has ended" if operation is Operation.EXIT else f"called {operation.label}"
        for operation in (Operation(operations[0]), Operation(operations[other]))
    )
    return (
        f"[cluster] expected every rank to make the same call, "
        f"but rank 0 {first} and rank {other} {second}"
    )


# MPI gives a process one world. `plait run` joins it before the script begins.
_current: World | None = None


def current_world() -> World | None:
    """None outside a job, and in a process that a rank has forked."""
    return _current


def set_current_world(world: World | None) -> None:
    global _current
    _current = world

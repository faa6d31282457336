"""Keeps the ranks of a job synchronized, even when some have more batches than others.

Before any collective operation, the ranks all-gather a request that says which operation each one
wants. If any rank wants an optimizer step, all ranks take that step, the others with an empty
gradient, and then they exchange requests again. So a rank with extra batches never hangs.
"""

import contextlib
import enum
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from plait._base import Array
from plait.engine import Gradients
from plait.optim.internal import NonFiniteGradientError

_SPIN_SECONDS = 0.02
_LONGEST_SLEEP_SECONDS = 0.01


class Operation(enum.IntEnum):
    """The collective operations that a rank can request."""

    STEP = enum.auto()
    END_OF_SHARD = enum.auto()
    DISTRIBUTE = enum.auto()
    BARRIER = enum.auto()
    BROADCAST = enum.auto()
    GATHER = enum.auto()
    EXIT = enum.auto()


class Replica(Protocol):
    """One rank's copy of a distributed optimizer."""

    @property
    def rate(self) -> float: ...

    def step_together(self, gradients: Gradients, rate: float, contributors: int) -> None: ...

    def catch_up(self) -> None:
        """Fetch any newer weights. It is called when no rank is in a step."""

    def close(self) -> None:
        """Called once every rank's script has ended."""


class World:
    """All the ranks of a job, as in MPI's `COMM_WORLD`.

    Attributes:
        broken: An exception interrupted a collective operation, so no other can follow it.
    """

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.replicas: list[Replica] = []
        self.training_thread: int | None = None
        self.broken = False
        self._lock = threading.RLock()
        # A row for each rank: its operation, its optimizer's number and its learning rate.
        self._requests = np.zeros((comm.size, 3))

    def step(self, replica: Replica, gradients: Gradients) -> None:
        with self._lock:
            number = self.replicas.index(replica)
            while True:
                self._exchange_requests(Operation.STEP, number, replica.rate)
                if self._take_step(number, gradients) == number:
                    return

    @contextlib.contextmanager
    def collective(self, operation: Operation) -> Iterator[Any]:
        """Join the other ranks' steps until all request `operation`. Yields the communicator."""
        with self._lock:
            while True:
                operations = self._exchange_requests(operation)
                if Operation.STEP in operations:
                    self._take_step()
                # A rank that broke out of its `shard` loop never requests END_OF_SHARD. It waits in
                # its next operation until the others have finished their loops.
                elif (
                    operation is Operation.END_OF_SHARD or Operation.END_OF_SHARD not in operations
                ):
                    break
            if operation is not Operation.END_OF_SHARD and len(set(operations)) > 1:
                raise RuntimeError(_disagreement(operations))
            if operation is not Operation.EXIT:
                for replica in self.replicas:
                    replica.catch_up()
            yield self.comm

    def _take_step(self, own: int | None = None, gradients: Gradients | None = None) -> int:
        """Step the lowest-numbered optimizer that any rank has requested. Returns its number."""
        stepping: Array = self._requests[self._requests[:, 0] == Operation.STEP]
        number = int(stepping[:, 1].min())
        rates = stepping[stepping[:, 1] == number, 2]
        share = gradients if gradients is not None and number == own else Gradients()
        self.broken = True
        try:
            self.replicas[number].step_together(share, float(rates[0]), len(rates))
        except NonFiniteGradientError:  # No rank has changed a weight, so all can go on.
            self.broken = False
            if number == own:
                raise
        self.broken = False
        return number

    def _exchange_requests(
        self, operation: Operation, number: int = 0, rate: float = 0.0
    ) -> list[int]:
        from mpi4py import MPI

        if self.broken:
            raise RuntimeError(
                "[cluster] this rank was interrupted while it worked with the others, "
                "and cannot rejoin them"
            )
        self.broken = True
        self._requests[self.comm.rank] = operation, number, rate
        request, start = self.comm.Iallgather(MPI.IN_PLACE, self._requests), time.monotonic()
        # MPI's own wait would spin on a core and block Ctrl-C for as long as another rank is busy.
        while not request.Test():
            if (waited := time.monotonic() - start) > _SPIN_SECONDS:
                time.sleep(min(waited / 100, _LONGEST_SLEEP_SECONDS))
        self.broken = False
        return [int(operation) for operation in self._requests[:, 0]]


def _disagreement(operations: list[int]) -> str:
    other = next(rank for rank, operation in enumerate(operations) if operation != operations[0])
    first, second = (
        "has ended" if operation is Operation.EXIT else f"called {operation.name.lower()}()"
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

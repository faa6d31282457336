"""How ranks keep in step, though some take more steps than others.

All that ranks do together begins with a *roll call*, in which each says what it has come for. While
any has come to step, the others take that step too, with no gradient of their own, and call again.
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
_LONGEST_NAP = 0.01


class Errand(enum.IntEnum):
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
        """Called once no rank is stepping."""

    def close(self) -> None:
        """Called once every rank's script has ended."""


class World:
    """The ranks of a job.

    Attributes:
        broken: An exception left a roll call or a step half done, so no other can follow.
    """

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.replicas: list[Replica] = []
        self.training_thread: int | None = None
        self.broken = False
        self._turn = threading.RLock()
        self._errands = np.zeros((comm.size, 3))

    def step(self, replica: Replica, gradients: Gradients) -> None:
        with self._turn:
            number = self.replicas.index(replica)
            while True:
                self._roll_call(Errand.STEP, number, replica.rate)
                if self._take_step(number, gradients) == number:
                    return

    @contextlib.contextmanager
    def meeting(self, errand: Errand) -> Iterator[Any]:
        """Follow the others' steps until all have come for `errand`, and give the communicator."""
        with self._turn:
            while True:
                errands = self._roll_call(errand)
                if Errand.STEP in errands:
                    self._take_step()
                # A rank that left its loop early has gone on to something else, and waits there.
                elif errand is Errand.END_OF_SHARD or Errand.END_OF_SHARD not in errands:
                    break
            if errand is not Errand.END_OF_SHARD and len(set(errands)) > 1:
                raise RuntimeError(_disagreement(errands))
            if errand is not Errand.EXIT:
                for replica in self.replicas:
                    replica.catch_up()
            yield self.comm

    def _take_step(self, own: int | None = None, gradients: Gradients | None = None) -> int:
        """Of the first optimizer that any rank has come to step. Gives its number."""
        stepping: Array = self._errands[self._errands[:, 0] == Errand.STEP]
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

    def _roll_call(self, errand: Errand, number: int = 0, rate: float = 0.0) -> list[int]:
        from mpi4py import MPI

        if self.broken:
            raise RuntimeError(
                "[cluster] this rank was interrupted while it worked with the others, "
                "and cannot rejoin them"
            )
        self.broken = True
        self._errands[self.comm.rank] = errand, number, rate
        request, start = self.comm.Iallgather(MPI.IN_PLACE, self._errands), time.monotonic()
        # MPI's own wait would keep a core busy, and Ctrl-C out, while another rank evaluates.
        while not request.Test():
            if (waited := time.monotonic() - start) > _SPIN_SECONDS:
                time.sleep(min(waited / 100, _LONGEST_NAP))
        self.broken = False
        return [int(errand) for errand in self._errands[:, 0]]


def _disagreement(errands: list[int]) -> str:
    other = next(rank for rank, errand in enumerate(errands) if errand != errands[0])
    first, second = (
        "has ended" if errand is Errand.EXIT else f"called {errand.name.lower()}()"
        for errand in (Errand(errands[0]), Errand(errands[other]))
    )
    return (
        f"[cluster] expected every rank to make the same call, "
        f"but rank 0 {first} and rank {other} {second}"
    )


# MPI gives a process one world. `plait run` joins it before the script begins.
current: World | None = None

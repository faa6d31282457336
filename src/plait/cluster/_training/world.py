"""Keeps the ranks of a job synchronized, even when some have more batches than others.

Before any collective operation, the ranks all-gather a request that says which operation each one
wants. If any rank wants an optimizer step, all ranks take that step, the others with an empty
gradient, and then they exchange requests again. So a rank with extra batches never hangs.

A request also shows whether the ranks still agree: on the place of the call, on the batches, and on
the weights. They exchange more only if it suggests that they do not.

An error in a collective operation is raised on every rank, and the job can go on. That is not
possible in the middle of a step or a transfer. There the rank gives up: it makes no more MPI calls,
and the launcher tells the others, who raise in place of waiting for it.
"""

import dataclasses
import enum
import threading
import zlib
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from plait._base import Array
from plait.cluster._training.batches import Batches
from plait.cluster._training.communicator import (
    Communicator,
    DisagreementError,
    OtherRankError,
    summary,
)
from plait.cluster._training.places import Place, current_place, one_has_left_a_loop, outer_counters
from plait.cluster._training.positions import Positions
from plait.cluster._training.replicas import Replica
from plait.cluster._training.weights import SharedWeights, Step
from plait.engine import Gradients
from plait.optim.internal import NonFiniteGradientError

_T = TypeVar("_T")

# The columns of a request. The last two say whether a rank has news of those.
_OPERATION, _OPTIMIZER, _RATE, _PLACE, _COUNTERS, _BATCHES, _WEIGHTS, _REPLICAS = range(8)


class Operation(enum.IntEnum):
    """The collective operations that a rank can request."""

    STEP = enum.auto()
    SHARD = enum.auto()
    DEAL = enum.auto()  # The next round of a `shard` loop whose batches come from rank 0.
    END_OF_SHARD = enum.auto()
    DISTRIBUTE = enum.auto()
    BARRIER = enum.auto()
    BROADCAST = enum.auto()
    GATHER = enum.auto()
    EXIT = enum.auto()

    @property
    def label(self) -> str:
        return "next(shard())" if self is Operation.DEAL else f"{self.name.lower()}()"


_OF_THE_SCRIPT = {Operation.BARRIER, Operation.BROADCAST, Operation.GATHER}


@dataclasses.dataclass(frozen=True)
class _Agreed:
    """An error that all ranks know of, so they are still in step after it."""

    error: Exception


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

    def __init__(self, mpi: Any, launcher: Launcher, secret: bytes) -> None:
        self.comm = Communicator(mpi, launcher.pause, secret)
        self.batches, self.weights = Batches(self.comm), SharedWeights(self.comm)
        self.positions = Positions(self.comm)
        self.replicas: list[Replica[Any]] = []
        self.training_thread = threading.get_ident()
        self.broken = False
        self._launcher = launcher
        self._lock = threading.RLock()
        # Those from which all ranks have called at once, with the counters that they had in common.
        self._common_places: dict[int, set[str]] = {}
        self._left_unevenly = False  # A loop has ended while some rank was in another call.

    def step(self, replica: Replica[Any], gradients: Gradients) -> None:
        number, rate = self.replicas.index(replica), replica.rate
        self._guard(Operation.STEP, lambda: self._step(number, rate, gradients))

    def collective(self, operation: Operation, action: Callable[[], _T]) -> _T:
        """Join the other ranks' steps until all request `operation`, and then call `action`."""
        place = current_place()
        return self._guard(operation, lambda: self._collective(operation, place, action))

    def _guard(self, operation: Operation, exchange: Callable[[], _T | _Agreed]) -> _T:
        """Most exceptions from `exchange` leave the ranks out of step, so this one gives up."""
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
            except DisagreementError:
                self.broken = False
                raise
            except BaseException as error:
                self._launcher.give_up(f"failed in {operation.label} with {summary(error)}")
                raise
        if isinstance(result, _Agreed):
            raise result.error
        return result

    def _step(self, own: int, rate: float, gradients: Gradients) -> _Agreed | None:
        while True:
            requests = self._exchange(Operation.STEP, own, rate, gradients=gradients)
            number, refusal = self._take_step(requests, own, gradients)
            if number == own:
                return refusal

    def _collective(
        self, operation: Operation, place: Place, action: Callable[[], _T]
    ) -> _T | _Agreed:
        ran_out, counters = False, outer_counters() if operation in _OF_THE_SCRIPT else ()
        digest = zlib.crc32(repr(counters).encode())
        while True:
            requests = self._exchange(operation, place=place.stack, counters=digest)
            operations = set(requests[:, _OPERATION].tolist())
            if Operation.STEP in operations:
                self._take_step(requests)
                ran_out = True
            elif Operation.END_OF_SHARD in operations:
                # A rank that broke out of its `shard` loop never requests END_OF_SHARD. It waits
                # in its next operation until the others have finished their loops.
                self._left_unevenly |= len(operations) > 1
                self._catch_up(requests, all_are_here=len(operations) == 1)
                if operation is Operation.END_OF_SHARD:
                    return action()
            else:
                break
        self._require_same_call(requests, operation, place, ran_out)
        if len(set(requests[:, _PLACE].tolist())) == 1:
            self._require_same_pass(requests, operation, place, dict(counters))
        try:
            if operation not in (Operation.DEAL, Operation.EXIT):
                self._catch_up(requests)
            if operation is Operation.SHARD:
                self.weights.pair_the_rest(even_if_used=False)
                self.weights.reconcile(None)
            result = action()
            self.comm.barrier()  # This is where a rank learns of an error after the last exchange.
        except Exception as error:
            if self.comm.interrupted:
                raise
            if not isinstance(error, OtherRankError):
                self.comm.raise_on_all(error, operation.label)
            return _Agreed(error)
        return result

    def _exchange(
        self,
        operation: Operation,
        optimizer: int = 0,
        rate: float = 0,
        place: int = 0,
        counters: int = 0,
        gradients: Gradients | None = None,
    ) -> Array:
        """Every rank's request, as a row."""
        request = [operation, optimizer, rate, place, counters, self.batches.offer()]
        request.append(bool(self.replicas) and self.weights.has_news(gradients))
        request.append(any(replica.has_news() for replica in self.replicas))
        requests = self.comm.gather_rows(np.array(request, float))
        if len(set(requests[:, _BATCHES].tolist())) > 1:
            self.batches.compare()
        return requests

    def _require_same_call(
        self, requests: Array, operation: Operation, place: Place, ran_out: bool
    ) -> None:
        """Calls on different lines may belong together, as in the branches of `if rank() == 0`.

        They do not if a rank may still be in its loop, or if all ranks have shared one of the lines
        before. Ranks may take turns by barriers in and out of loops, so those need more evidence,
        such as a rank that `ran_out` of batches while it waited in this call.
        """
        operations, places = (set(requests[:, column].tolist()) for column in (_OPERATION, _PLACE))
        uneven, self._left_unevenly = self._left_unevenly, False
        if len(operations) == 1:
            if len(places) == 1 or operation is Operation.EXIT:
                return
            blocks, idle = zip(*self.comm.gather((place.blocks(), ran_out)), strict=True)
            shared, left = bool(places & self._common_places.keys()), one_has_left_a_loop(blocks)
            if operation is Operation.BARRIER:
                uneven |= left and (shared or any(idle))
            else:
                uneven |= left or shared
            if not uneven:
                return
        column = requests[:, _OPERATION if len(operations) > 1 else _PLACE]
        other = int(np.flatnonzero(column != column[0])[0])
        own = f"called {operation.label} at {place.line}"
        calls = self.comm.gather("has ended" if operation is Operation.EXIT else own)
        raise DisagreementError(
            f"[cluster] expected every rank to make the same call, but rank 0 {calls[0]} and rank "
            f"{other} {calls[other]}; a loop in which the ranks have different numbers of batches "
            "must leave such calls until after its end"
        )

    def _require_same_pass(
        self, requests: Array, operation: Operation, place: Place, counters: dict[str, int]
    ) -> None:
        """Calls on one line do not belong together if an epoch that the ranks shared has parted."""
        by_rank = [counters]
        if len(set(requests[:, _COUNTERS].tolist())) > 1:
            by_rank = self.comm.gather(counters)
        shared = self._common_places.get(place.stack, set())
        alike = {name for name in counters if all(c.get(name) == counters[name] for c in by_rank)}
        self._common_places[place.stack] = alike
        for name in sorted(shared - alike) if len(by_rank) > 1 else ():
            raise DisagreementError(
                f"[cluster] expected every rank to call {operation.label} at {place.line} in the "
                f"same pass of its loop, but {name} is {[c.get(name) for c in by_rank]} by rank; "
                "a loop in which the ranks have different numbers of batches must leave such "
                "calls until after its end"
            )

    def _catch_up(self, requests: Array, all_are_here: bool = True) -> None:
        self._reconcile(requests)
        for replica in self.replicas:
            replica.catch_up(all_are_here)

    def _reconcile(
        self, requests: Array, stepping: Replica[Any] | None = None, step: Step | None = None
    ) -> None:
        """Spread what the scripts have changed since the last step, if they have."""
        if not requests[:, _REPLICAS].any():
            if requests[:, _WEIGHTS].any():
                self.weights.reconcile(step)
            return
        changed = [each for each in self.replicas if each.pair_new(each is stepping)]
        self.weights.reconcile(step)
        for replica in changed:
            replica.adopt_new()
        for replica in self.replicas:
            replica.share_loaded_state()

    def _take_step(
        self, requests: Array, own: int | None = None, gradients: Gradients | None = None
    ) -> tuple[int, _Agreed | None]:
        """Step the lowest-numbered optimizer that any rank has requested. Returns its number."""
        stepping: Array = requests[:, _OPERATION] == Operation.STEP
        number = int(requests[stepping, _OPTIMIZER].min())
        ranks = np.flatnonzero(stepping & (requests[:, _OPTIMIZER] == number)).tolist()
        share = gradients if gradients is not None and number == own else Gradients()
        replica = self.replicas[number]
        step = Step(replica.parameters, share, ranks)
        try:
            self._reconcile(requests, replica, step)
            replica.step_together(share, float(requests[ranks[0], _RATE]), ranks)
        except (NonFiniteGradientError, DisagreementError) as error:
            return number, _Agreed(error)  # No rank has taken the step, so all can go on.
        self.weights.note_step(step)
        return number, None


# MPI gives a process one world. `plait run` joins it before the script begins.
_current: World | None = None


def current_world() -> World | None:
    """None outside a job, and in a process that a rank has forked."""
    return _current


def set_current_world(world: World | None) -> None:
    global _current
    _current = world

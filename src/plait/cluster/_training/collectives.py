"""What a script asks of the other ranks."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from plait._base import describe, rank, size
from plait.cluster._training import world as _world
from plait.cluster._training.world import Errand, World

_T = TypeVar("_T")


def shard(batches: Iterable[_T]) -> Iterator[_T]:
    """Every `size()`th item, from number `rank()`. All ranks must give the same, in one order.

    A rank that runs out follows the others' steps, so all leave the loop with the same weights.
    """
    if not isinstance(batches, Iterable):
        raise TypeError(f"[shard] expected a list of batches, got {describe(batches)}")
    return _then_wait(itertools.islice(batches, rank(), None, size()))


def barrier() -> None:
    """Wait for every rank, following the steps that they take meanwhile."""
    if world := world_for("barrier"):
        with world.meeting(Errand.BARRIER):
            pass


def broadcast(value: _T) -> _T:
    """Rank 0's `value`, which must pickle. Every rank must call this."""
    if world := world_for("broadcast"):
        with world.meeting(Errand.BROADCAST) as comm:
            value = comm.bcast(value)
    return value


def gather(value: _T) -> list[_T]:
    """On every rank, all the ranks' values in order. They must pickle."""
    if world := world_for("gather"):
        with world.meeting(Errand.GATHER) as comm:
            return list(comm.allgather(value))
    return [value]


def world_for(owner: str) -> World | None:
    if _world.current is None and size() > 1:
        raise RuntimeError(
            f"[{owner}] expected to be called by rank {rank()} itself, "
            "got a process that it started"
        )
    return _world.current


def _then_wait(share: Iterator[_T]) -> Iterator[_T]:
    yield from share
    # A thread that reads ahead reaches the end while its rank still has steps to take.
    if (world := _world.current) and world.training_thread == threading.get_ident():
        with world.meeting(Errand.END_OF_SHARD):
            pass

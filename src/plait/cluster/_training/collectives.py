"""The collective operations that a script can call."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from plait._base import describe, rank, size
from plait.cluster._training.world import Operation, World, current_world

_T = TypeVar("_T")


def shard(batches: Iterable[_T]) -> Iterator[_T]:
    """This rank's share of `batches`: every `size()`th item, starting at `rank()`.

    All ranks must pass the same items in the same order. A rank that runs out of items keeps
    joining the others' steps, so all ranks leave the loop with the same weights.
    """
    if not isinstance(batches, Iterable):
        raise TypeError(f"[shard] expected a list of batches, got {describe(batches)}")
    return _then_wait(itertools.islice(batches, rank(), None, size()))


def barrier() -> None:
    """Wait for every rank, and join any optimizer steps that they take meanwhile."""
    if world := world_for("barrier"):
        with world.collective(Operation.BARRIER):
            pass


def broadcast(value: _T) -> _T:
    """Rank 0's `value`, which must pickle. Every rank must call this."""
    if world := world_for("broadcast"):
        with world.collective(Operation.BROADCAST) as comm:
            value = comm.bcast(value)
    return value


def gather(value: _T) -> list[_T]:
    """A list of every rank's `value`, in order of rank. Every rank must call this, and gets it."""
    if world := world_for("gather"):
        with world.collective(Operation.GATHER) as comm:
            return list(comm.allgather(value))
    return [value]


def world_for(owner: str) -> World | None:
    if current_world() is None and size() > 1:
        raise RuntimeError(
            f"[{owner}] expected to be called by rank {rank()} itself, "
            "got a process that it started"
        )
    return current_world()


def _then_wait(share: Iterator[_T]) -> Iterator[_T]:
    yield from share
    # Only the training thread waits. A prefetching thread gets here while steps are still to come.
    if (world := current_world()) and world.training_thread == threading.get_ident():
        with world.collective(Operation.END_OF_SHARD):
            pass

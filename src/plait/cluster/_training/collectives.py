"""The collective operations that a script can call."""

import itertools
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from plait._base import describe
from plait.cluster._training.outsiders import rank_and_size
from plait.cluster._training.places import current_place
from plait.cluster._training.positions import lists_indexed_by
from plait.cluster._training.world import Operation, World, current_world

_T = TypeVar("_T")


def rank() -> int:
    """This process's number in its job, from 0. A rank's workers have its number."""
    return rank_and_size("rank")[0]


def size() -> int:
    """How many ranks the job has."""
    return rank_and_size("size")[1]


def shard(batches: Iterable[_T]) -> Iterator[_T]:
    """This rank's share of `batches`: every `size()`th item, starting at `rank()`.

    Every rank must call this. If their items or orders differ, rank 0's count. A rank that runs out
    of items keeps joining the others' steps, so all ranks leave the loop with the same weights.
    """
    if not isinstance(batches, Iterable):
        raise TypeError(f"[shard] expected a list of batches, got {describe(batches)}")
    world = _world_for("shard")
    if world is None or world.comm.size == 1:
        return (batch for batch in batches)
    line = current_place().line
    lists = lists_indexed_by(batches, sys._getframe(1))
    if isinstance(batches, list | tuple | np.ndarray) and _is_training(world):
        listed = cast(Sequence[_T], batches)

        def begin() -> Iterator[_T]:
            world.positions.require_one_order(lists, line)
            return world.batches.share_of_list(listed, line)

        share = world.collective(Operation.SHARD, begin)
    else:
        share = _share_of_iterator(world, iter(batches), lists, line)
    return _then_wait(world, share)


def barrier() -> None:
    """Wait for every rank, and join any optimizer steps that they take meanwhile."""
    if world := _world_for("barrier"):
        world.collective(Operation.BARRIER, lambda: None)


def broadcast(value: _T) -> _T:
    """Rank 0's `value`, which must pickle. Every rank must call this."""
    if world := _world_for("broadcast"):
        return world.collective(Operation.BROADCAST, lambda: world.comm.broadcast(value))
    return value


def gather(value: _T) -> list[_T]:
    """A list of every rank's `value`, in order of rank. Every rank must call this, and gets it."""
    if world := _world_for("gather"):
        return world.collective(Operation.GATHER, lambda: world.comm.gather(value))
    return [value]


def _world_for(owner: str) -> World | None:
    """The job's world, or None for a process that is rightly alone."""
    if (world := current_world()) is None:
        own, size = rank_and_size(owner)
        if size > 1:
            raise RuntimeError(
                f"[{owner}] expected to be called by rank {own} itself, got a worker that it "
                f"started, which cannot reach the other ranks; call {owner} in the rank, and hand "
                "the worker its result"
            )
    return world


def _is_training(world: World) -> bool:
    """Only the training thread waits for other ranks. A prefetching one runs ahead of the steps."""
    return world is current_world() and world.training_thread == threading.get_ident()


def _share_of_iterator(
    world: World, batches: Iterator[_T], lists: dict[str, Any], line: str
) -> Iterator[_T]:
    first = list(itertools.islice(batches, 1))
    batches = itertools.chain(first, batches)

    def begin() -> bool:
        must_deal = world.batches.must_deal(first, line)
        world.positions.require_one_order(lists, line)
        return must_deal

    if not _is_training(world) or not world.collective(Operation.SHARD, begin):
        yield from world.batches.share_of_iterator(batches, line)
        return
    is_last = False
    while not is_last:
        own, is_last = world.collective(Operation.DEAL, lambda: world.batches.deal(batches, line))
        yield from own


def _then_wait(world: World, share: Iterator[_T]) -> Iterator[_T]:
    yield from share
    if _is_training(world):
        world.collective(Operation.END_OF_SHARD, lambda: None)

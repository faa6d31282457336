"""The collective operations that a script can call."""

import itertools
import multiprocessing
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import TypeVar

from plait import _base
from plait._base import describe
from plait.cluster._training.world import Operation, World, current_world

_T = TypeVar("_T")

RESTART_VARIABLE = "PLAIT_RESTART"  # Every rank has it, and so do the processes that it starts.
_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "SLURM_STEP_NUM_TASKS": "srun",
    "PMI_SIZE": "mpiexec",
}


def rank() -> int:
    """This process's number in its job, from 0."""
    world_for("rank")
    return _base.rank()


def size() -> int:
    """How many ranks the job has."""
    world_for("size")
    return _base.size()


def shard(batches: Iterable[_T]) -> Iterator[_T]:
    """This rank's share of `batches`: every `size()`th item, starting at `rank()`.

    All ranks must pass the same items in the same order. A rank that runs out of items keeps
    joining the others' steps, so all ranks leave the loop with the same weights.
    """
    if not isinstance(batches, Iterable):
        raise TypeError(f"[shard] expected a list of batches, got {describe(batches)}")
    world_for("shard")
    if RESTART_VARIABLE in os.environ and multiprocessing.parent_process():
        warnings.warn(
            "[shard] a process that a rank has started is not part of the job, so it gets every "
            "batch; to get the rank's share, call shard in the rank itself",
            RuntimeWarning,
            stacklevel=2,
        )
    return _then_wait(itertools.islice(batches, _base.rank(), None, _base.size()))


def barrier() -> None:
    """Wait for every rank, and join any optimizer steps that they take meanwhile."""
    if world := world_for("barrier"):
        world.collective(Operation.BARRIER, lambda: None)


def broadcast(value: _T) -> _T:
    """Rank 0's `value`, which must pickle. Every rank must call this."""
    if world := world_for("broadcast"):
        return world.collective(Operation.BROADCAST, lambda: world.comm.broadcast(value))
    return value


def gather(value: _T) -> list[_T]:
    """A list of every rank's `value`, in order of rank. Every rank must call this, and gets it."""
    if world := world_for("gather"):
        return world.collective(Operation.GATHER, lambda: world.comm.gather(value))
    return [value]


def world_for(owner: str) -> World | None:
    """The job's world. Where there is none but the user may expect one, it warns."""
    if (world := current_world()) is None and (launcher := other_launcher()):
        warnings.warn(
            f"[{owner}] each process that {launcher} started trains alone, as rank 0 of 1; "
            "to make them one job, start it with `plait run`",
            RuntimeWarning,
            stacklevel=3,
        )
    return world


def other_launcher() -> str | None:
    """The program, other than `plait run`, that has started this process as one of several."""
    if RESTART_VARIABLE in os.environ:
        return None
    found = (name for size, name in _SIZE_VARIABLES.items() if os.environ.get(size, "1") != "1")
    return next(found, None)


def _then_wait(share: Iterator[_T]) -> Iterator[_T]:
    yield from share
    # Only the training thread waits. A prefetching thread gets here while steps are still to come.
    if (world := current_world()) and world.training_thread == threading.get_ident():
        world.collective(Operation.END_OF_SHARD, lambda: None)

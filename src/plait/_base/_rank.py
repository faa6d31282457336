"""This process's place in a job, as `plait run` has told it."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")

RANK_VARIABLE, SIZE_VARIABLE = "PLAIT_RANK", "PLAIT_SIZE"

# A process that a rank starts is not that rank, so it must not inherit the variables.
_rank, _size = int(os.environ.pop(RANK_VARIABLE, 0)), int(os.environ.pop(SIZE_VARIABLE, 1))

weight_watchers: list[Callable[[Any], None]] = []


def _become_alone() -> None:
    global _rank, _size
    _rank, _size = 0, 1
    weight_watchers.clear()


os.register_at_fork(after_in_child=_become_alone)


def rank() -> int:
    """This process's number in its job, from 0."""
    return _rank


def size() -> int:
    """How many ranks the job has."""
    return _size


def announced(weights: _T) -> _T:
    """Tell the job of a new parameter, which its ranks must keep alike."""
    for watcher in weight_watchers:
        watcher(weights)
    return weights

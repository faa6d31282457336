"""This process's place in a job, as `plait run` has told it."""

import os

RANK_VARIABLE, SIZE_VARIABLE = "PLAIT_RANK", "PLAIT_SIZE"

_rank, _size = int(os.environ.get(RANK_VARIABLE, 0)), int(os.environ.get(SIZE_VARIABLE, 1))


def rank() -> int:
    """This process's number in its job, from 0."""
    return _rank


def size() -> int:
    """How many ranks the job has."""
    return _size

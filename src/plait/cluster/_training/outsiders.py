"""Processes that look like ranks and are not: a rank's workers, and another launcher's tasks."""

import hashlib
import multiprocessing
import os

from plait import _base

RESTART_VARIABLE = "PLAIT_RESTART"  # Every rank has it, and so do the processes that it starts.
_PARENT_VARIABLE = "PLAIT_PARENT"  # A rank's family, its number, and the job's size.
_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "SLURM_STEP_NUM_TASKS": "srun",
    "PMI_SIZE": "mpiexec",
}


def tell_workers() -> None:
    """A rank calls this, so that its workers know whose they are."""
    os.environ[_PARENT_VARIABLE] = f"{_family()} {_base.rank()} {_base.size()}"


def rank_and_size(owner: str) -> tuple[int, int]:
    """This rank's, or those of the rank whose worker this process is."""
    if launcher := other_launcher():
        variables = " ".join(f"-u {name}" for name in _SIZE_VARIABLES if name in os.environ)
        raise RuntimeError(
            f"[{owner}] expected a job that `plait run` started, got one of several tasks of "
            f"{launcher}, each of which would train alone; use `plait run` in place of {launcher}, "
            f"or start tasks that are meant to be separate with `env {variables} python ...`"
        )
    family, rank, size = os.environ.get(_PARENT_VARIABLE, "- 0 1").split()
    return (int(rank), int(size)) if family == _family() else (_base.rank(), _base.size())


def _family() -> str:
    """Forks and `multiprocessing`'s workers inherit this key. Another program has its own."""
    return hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()


def other_launcher() -> str | None:
    """The program, other than `plait run`, that has started this process as one of several."""
    if RESTART_VARIABLE in os.environ:
        return None
    found = (name for size, name in _SIZE_VARIABLES.items() if os.environ.get(size, "1") != "1")
    return next(found, None)

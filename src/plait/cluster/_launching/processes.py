"""Ending the processes that a job has on one host. Off Linux, only process groups are ended."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Collection
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_DAEMONS = ("prted", "orted", "prterun", "prte", "mpirun", "orterun")

_libc = ctypes.CDLL(None)


def die_with_parent() -> None:
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def adopt_orphans() -> None:
    """Become a subreaper, so that `kill_children` also finds descendants that were orphaned."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def kill_children(excluding: Collection[int]) -> None:
    """Kill this process's children, and then the orphans that it adopts as a result."""
    seen = set(excluding)
    while children := set(_children()) - seen:
        seen |= children
        for child in children:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def mpi_ancestors() -> list[int]:
    """Open MPI's daemon, which started this process, then the SSH session that started that."""
    daemon = os.getppid()
    name, ancestor = _name_and_parent(daemon)
    if name not in _DAEMONS:
        return []
    if name not in ("prted", "orted"):  # A session above mpirun is the user's own login.
        return [daemon]
    for _ in range(2):  # The login shell may stand between.
        name, parent = _name_and_parent(ancestor)
        if name in ("sshd", "sshd-session"):
            return [daemon, ancestor]
        ancestor = parent
    return [daemon]


def end_ancestors(mpi_ancestors: list[int]) -> None:
    """Give the daemon a moment to remove its files, then kill it: it hangs if its link is cut."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The daemon passes it on.
    if not mpi_ancestors or os.getppid() != mpi_ancestors[0]:
        return
    daemon, *sessions = mpi_ancestors
    for pid in [*sessions, daemon]:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGTERM)
    time.sleep(0.5)
    if os.getppid() == daemon:
        os.kill(daemon, signal.SIGKILL)


def _children() -> list[int]:
    pids = [int(entry.name) for entry in Path("/proc").glob("[0-9]*")]
    return [pid for pid in pids if _name_and_parent(pid)[1] == os.getpid()]


def _name_and_parent(pid: int) -> tuple[str, int]:
    try:
        status = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except OSError:
        return "", 0
    name, _, fields = status.partition("(")[2].rpartition(")")
    return name, int(fields.split()[1])

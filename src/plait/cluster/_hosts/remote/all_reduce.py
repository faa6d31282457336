"""Starts a small job, as `plait run` would. It runs in the cluster's Python, which has plait."""

from __future__ import annotations

import ipaddress
from typing import Any

_RANK = """
import signal, sys, time
signal.alarm(int(sys.argv[1]))  # A rank that hangs on another host would outlive mpirun.
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
mine = np.arange(1 << 19) + world.rank
total = np.empty_like(mine)
world.Allreduce(mine, total)
expected = (mine - world.rank) * world.size + sum(range(world.size))
verdicts = world.gather(np.array_equal(total, expected))
if world.rank == 0:
    print(f"right on {sum(verdicts)} ranks")
"""


def all_reduce(fields: dict[str, Any], seconds: int) -> tuple[str, str]:
    """The job's output and errors."""
    from plait.cluster._hosts.file import Cluster, Host
    from plait.cluster._hosts.mpirun import run_under_mpi

    fields["hosts"] = tuple(Host(**host) for host in fields["hosts"])
    fields["network"] = fields["network"] and ipaddress.IPv4Network(fields["network"])
    cluster = Cluster(**fields)
    argv = [cluster.python, "-m", "mpi4py", "-c", _RANK, str(seconds + 1)]
    result = run_under_mpi(cluster, argv, timeout=seconds)
    return "" if result.returncode else result.stdout, result.stderr

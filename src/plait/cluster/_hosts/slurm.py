"""The nodes of the Slurm allocation that this process is in."""

import os
import re
import shutil
import subprocess

from plait.cluster._hosts.file import Host
from plait.cluster._hosts.ssh import last_line


def in_allocation() -> bool:
    """Whether ranks are started through Slurm.

    A container inherits Slurm's variables without its programs. On one node it needs none of them.
    """
    if "SLURM_JOB_ID" not in os.environ:
        return False
    if missing := [name for name in ("scontrol", "srun") if not shutil.which(name)]:
        if os.environ.get("SLURM_JOB_NUM_NODES") == "1":
            return False
        raise ValueError(
            f"expected Slurm's {' and '.join(missing)} on the path, since SLURM_JOB_ID is set; "
            "to run on this machine alone, use `env -u SLURM_JOB_ID plait run -n RANKS`"
        )
    return True


def allocated_hosts(ranks: int | None) -> tuple[Host, ...]:
    """Spread `ranks` evenly over the nodes. A node gets more than its tasks only if all are full.

    By default there is a rank for each task that was asked for, or else one on each node.
    """
    listing = subprocess.run(["scontrol", "show", "hostnames"], capture_output=True, text=True)
    if listing.returncode or not (names := listing.stdout.split()):
        raise ValueError(f"cannot list the allocation's nodes: {last_line(listing.stderr)}")
    tasks = dict(zip(names, _tasks_per_node(len(names)), strict=True))
    if ranks is None:
        per_node = int(os.environ.get("SLURM_NTASKS_PER_NODE", 1))
        ranks = int(os.environ.get("SLURM_NTASKS", per_node * len(names)))
    slots = dict.fromkeys(names, 0)
    while ranks:
        with_room = [name for name in names if slots[name] < tasks[name]]
        for name in (with_room or names)[:ranks]:
            slots[name] += 1
            ranks -= 1
    return tuple(Host(name, count) for name, count in slots.items() if count)


def _tasks_per_node(nodes: int) -> list[int]:
    """Slurm writes the counts 4, 4, 4, 2 as `4(x3),2`."""
    text = os.environ.get("SLURM_TASKS_PER_NODE", f"1(x{nodes})")
    runs = re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", text)
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    if len(counts) != nodes:
        raise ValueError(f"expected SLURM_TASKS_PER_NODE to cover {nodes} nodes, got {text!r}")
    return counts

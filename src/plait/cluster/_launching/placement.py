"""Where a job runs: on this machine, on a cluster's hosts, or in a Slurm allocation."""

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
from collections.abc import Iterable
from ipaddress import IPv4Address

from plait.cluster._hosts.file import Cluster, Host
from plait.cluster._hosts.ssh import SSH_FAILED, last_line, on_each, run_on, ssh_command

_MOST_RANKS = 4096
_MOST_RANKS_A_CORE = 32
_LOOPBACK = "127.0.0.1"


@dataclasses.dataclass(frozen=True)
class Placement:
    size: int
    address: str  # At which the ranks can reach this machine.
    cluster: Cluster | None = None

    @property
    def python(self) -> str:
        return self.cluster.python if self.cluster else sys.executable

    def diagnose(self) -> list[str]:
        """After a start that failed: what is wrong with each host."""
        if (cluster := self.cluster) is None:
            return []
        probe = [cluster.python, "-P", "-c", "import plait.cluster._launching.supervisor"]
        results = on_each(cluster.names, lambda name: run_on(cluster, name, probe, timeout=12))
        return [
            f"cannot {'log in to' if result.returncode == SSH_FAILED else 'run plait on'} {name}: "
            f"{last_line(result.stderr)}"
            for name, result in results.items()
            if result.returncode
        ]


def place(ranks: int | None, cluster: Cluster | None) -> Placement:
    if cluster is not None:
        placement = _on_cluster(ranks or cluster.size, cluster)
    elif "SLURM_JOB_ID" in os.environ:
        placement = _in_allocation(ranks)
    elif ranks is None:
        raise ValueError("expected -n RANKS or --cluster FILE, outside a Slurm allocation")
    elif ranks > (most := _MOST_RANKS_A_CORE * (os.cpu_count() or 1)):
        raise ValueError(f"expected up to {most:,} ranks on this machine, got {ranks:,}")
    else:
        placement = Placement(ranks, _LOOPBACK)
    if placement.size > _MOST_RANKS:
        raise ValueError(f"expected up to {_MOST_RANKS:,} ranks, got {placement.size:,}")
    return placement


def _on_cluster(ranks: int, cluster: Cluster) -> Placement:
    if ranks > cluster.size:
        raise ValueError(f"expected up to {cluster.size} ranks, the slots in {cluster.path}")
    hosts, unplaced = [], ranks
    for host in cluster.hosts:
        if unplaced > 0:
            hosts.append(Host(host.name, min(host.slots, unplaced)))
        unplaced -= host.slots
    cluster = dataclasses.replace(cluster, hosts=tuple(hosts))
    if (network := cluster.network) is None:
        address = _address_towards(_real_name(cluster, name) for name in cluster.names)
    else:
        address = _address_towards([str(next(iter(network.hosts())))])
        if IPv4Address(address) not in network:
            raise ValueError(
                f"expected this machine to have an address in {network}, the network of "
                f"{cluster.path}; start the job on one of its hosts"
            )
    return Placement(ranks, address, cluster)


def _in_allocation(ranks: int | None) -> Placement:
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        raise ValueError("expected to be started once, by sbatch or salloc, and not by srun")
    nodes = subprocess.run(["scontrol", "show", "hostnames"], capture_output=True, text=True)
    if nodes.returncode:
        raise ValueError(f"cannot list the allocation's nodes: {last_line(nodes.stderr)}")
    names = nodes.stdout.split()
    size = ranks or int(os.environ.get("SLURM_NTASKS", len(names)))
    return Placement(size, _address_towards(names))


def _real_name(cluster: Cluster, name: str) -> str:
    """It may be an alias in the user's SSH configuration."""
    command = [*ssh_command(cluster), "-G", "--", name]
    lines = subprocess.run(command, capture_output=True, errors="replace").stdout.splitlines()
    return next((line.split()[1] for line in lines if line.startswith("hostname ")), name)


def _address_towards(names: Iterable[str]) -> str:
    """This machine's own, on the route to the first of them that is not its loopback."""
    for name in names:
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((name, 9))  # This looks up a route, and sends nothing.
            if not IPv4Address(address := probe.getsockname()[0]).is_loopback:
                return str(address)
    return _LOOPBACK

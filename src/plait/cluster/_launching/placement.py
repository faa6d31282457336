"""Where a job runs: on this machine, on a cluster's hosts, or in a Slurm allocation."""

import collections
import contextlib
import dataclasses
import os
import socket
import sys
from collections.abc import Iterable, Iterator, Sequence
from ipaddress import IPv4Address
from typing import NamedTuple

from plait.cluster._hosts import slurm
from plait.cluster._hosts.file import Cluster, Host
from plait.cluster._hosts.ssh import SSH_FAILED, last_line, on_each, run_on, settings_for
from plait.cluster._training.outsiders import other_launcher

_MOST_RANKS = 4096
_MOST_RANKS_A_CORE = 32
_LOOPBACK = "127.0.0.1"


class Arrival(NamedTuple):
    """Where a rank has started."""

    name: str | None  # The host that ssh or Slurm was asked for. None if mpirun started it itself.
    machine: str  # Its host's own name, and its address.


@dataclasses.dataclass(frozen=True)
class Placement:
    size: int
    address: str  # At which the ranks can reach this machine.
    cluster: Cluster | None = None
    hosts: tuple[Host, ...] = ()  # Empty for a job on this machine.

    @property
    def python(self) -> str:
        return self.cluster.python if self.cluster else sys.executable

    @property
    def is_local(self) -> bool:
        """Whether the whole job is on this machine."""
        return len(self.hosts) <= 1 and all(_is_this_machine(host.name) for host in self.hosts)

    def misplaced(self, arrivals: Sequence[Arrival]) -> Iterator[str]:
        """Each way in which the ranks are not where they were asked to be."""
        if not self.hosts:
            if len(machines := sorted({arrival.machine for arrival in arrivals})) > 1:
                yield f"expected every rank on this machine, got {', '.join(machines)}"
            return
        unreached = {host.name for host in self.hosts} - {arrival.name for arrival in arrivals}
        here = next(filter(_is_this_machine, sorted(unreached)), "this machine")
        counts = collections.Counter(arrival.name or here for arrival in arrivals)
        asked = {host.name: host.slots for host in self.hosts}
        for name in asked | counts:
            if counts[name] != asked.get(name, 0):
                yield f"expected {asked.get(name, 0)} of the ranks on {name}, got {counts[name]}"
        if self.cluster is None:  # Slurm may be set up with several nodes on one machine.
            return
        first_names: dict[str, str] = {}
        for name, machine in dict.fromkeys((name or here, machine) for name, machine in arrivals):
            if (first := first_names.setdefault(machine, name)) != name:
                yield (
                    f"expected {first} and {name} to be different hosts, but both are {machine}; "
                    "to run more ranks there, list it once with more slots"
                )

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
    if launcher := other_launcher():
        raise ValueError(
            f"expected to be started once, as by sbatch or salloc, and not by {launcher}"
        )
    if cluster is not None:
        placement = _on_cluster(ranks or cluster.size, cluster)
    elif slurm.in_allocation():
        hosts = slurm.allocated_hosts(ranks and _within_limit(ranks))
        address = _address_towards(host.name for host in hosts)
        placement = Placement(sum(host.slots for host in hosts), address, hosts=hosts)
    elif ranks is None:
        raise ValueError("expected -n RANKS or --cluster FILE, where Slurm does not give the ranks")
    elif ranks > (most := _MOST_RANKS_A_CORE * (os.cpu_count() or 1)):
        raise ValueError(f"expected up to {most:,} ranks on this machine, got {ranks:,}")
    else:
        placement = Placement(ranks, _LOOPBACK)
    _within_limit(placement.size)
    return dataclasses.replace(placement, address=_LOOPBACK) if placement.is_local else placement


def _within_limit(ranks: int) -> int:
    if ranks > _MOST_RANKS:
        raise ValueError(f"expected up to {_MOST_RANKS:,} ranks, got {ranks:,}")
    return ranks


def _on_cluster(ranks: int, cluster: Cluster) -> Placement:
    if ranks > cluster.size:
        raise ValueError(f"expected up to {cluster.size} ranks, the slots in {cluster.path}")
    hosts, unplaced = [], ranks
    for host in cluster.hosts:
        if unplaced > 0:
            hosts.append(dataclasses.replace(host, slots=min(host.slots, unplaced)))
        unplaced -= host.slots
    cluster = dataclasses.replace(cluster, hosts=tuple(hosts))
    if (network := cluster.network) is None:
        # A name may be an alias in the user's SSH configuration.
        address = _address_towards(
            settings_for(cluster, name).get("hostname", name) for name in cluster.names
        )
    else:
        address = _address_towards([str(next(iter(network.hosts())))])
        if IPv4Address(address) not in network:
            raise ValueError(
                f"expected this machine to have an address in {network}, the network of "
                f"{cluster.path}; start the job on one of its hosts"
            )
    return Placement(ranks, address, cluster, cluster.hosts)


def _is_this_machine(name: str) -> bool:
    own = socket.gethostname().lower()
    if name.lower() in (own, own.partition(".")[0]):
        return True
    try:
        with socket.socket() as probe:
            probe.bind((name, 0))  # Only a local address can be bound.
    except OSError:
        return False
    return True


def _address_towards(names: Iterable[str]) -> str:
    """This machine's own, on the route to the first of them that is not its loopback."""
    for name in names:
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((name, 9))  # This looks up a route, and sends nothing.
            if not IPv4Address(address := probe.getsockname()[0]).is_loopback:
                return str(address)
    return _LOOPBACK

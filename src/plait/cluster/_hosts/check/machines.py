"""The operating system, the user's id and the clock."""

import statistics
import time
from collections.abc import Iterator, Mapping

from plait.cluster._hosts.check.finding import Finding, command, edit_cluster_file, most_common
from plait.cluster._hosts.file import Cluster
from plait.cluster._hosts.remote import machine
from plait.cluster._hosts.remote.machine import Machine
from plait.cluster._hosts.session import Session, Sessions

_MOST_SECONDS_APART = 1.0
_CLOCK_READINGS = 5


def check_system(cluster: Cluster, machines: Mapping[str, Machine]) -> Iterator[Finding]:
    other, system = most_common({host: facts["system"] for host, facts in machines.items()})
    similar, release = most_common({host: facts["release"] for host, facts in machines.items()})
    for host, facts in machines.items():
        found = f"{facts['system']}, {facts['release']}"
        if facts["system"] != system or not system.startswith("Linux"):
            expected = f"{system}, as on {other}" if system.startswith("Linux") else "Linux"
            cause = f"expected {expected}, got {facts['system']}; take it out of the cluster file"
            yield Finding("system", host, "failed", found, cause, edit_cluster_file(cluster))
        elif facts["release"] != release:
            cause = f"{similar} has {release}, so a library built on one may not load on the other"
            yield Finding("system", host, "warning", found, cause)
        else:
            yield Finding("system", host, "ok", found)


def check_user(machines: Mapping[str, Machine]) -> Iterator[Finding]:
    other, (uid, gid) = most_common({host: (it["uid"], it["gid"]) for host, it in machines.items()})
    for host, facts in machines.items():
        user = facts["user"]
        found = f"{user}, uid {facts['uid']}, gid {facts['gid']}"
        if facts["uid"] != uid:
            cause = (
                f"{user} is uid {facts['uid']} here and {uid} on {other}, and NFS goes by the "
                f"number. Change it from another account, while {user} is logged out"
            )
            mend = command("sudo", "usermod", "--uid", uid, user, on=host)
            yield Finding("user", host, "failed", found, cause, mend)
        elif facts["gid"] != gid:
            cause = f"the group is {gid} on {other}, so shared files will show another group"
            yield Finding("user", host, "warning", found, cause)
        else:
            yield Finding("user", host, "ok", found)


def check_clock(sessions: Sessions) -> Iterator[Finding]:
    readings, _ = sessions.each(lambda host: _read_clock(sessions[host]))
    if not readings:
        return
    # The reference is the median clock. Of two medians, it is the one nearer to this machine's.
    offsets = [offset for offset, _ in readings.values()]
    middle = min(statistics.median_low(offsets), statistics.median_high(offsets), key=abs)
    reference, reference_error = next(
        (h, error) for h, (it, error) in readings.items() if it == middle
    )
    for host, (offset, error) in readings.items():
        gap = offset - middle
        if abs(gap) - error - reference_error <= _MOST_SECONDS_APART:
            yield Finding("clock", host, "ok", f"within {_MOST_SECONDS_APART:g} s")
        else:
            found = f"{abs(gap):,.1f} s {'ahead of' if gap > 0 else 'behind'} {reference}"
            cause = f"its clock is {found}, so shared files get misleading times"
            mend = command("sudo", "timedatectl", "set-ntp", "true", on=host)
            yield Finding("clock", host, "failed", found, cause, mend)


def _read_clock(session: Session) -> tuple[float, float]:
    """How many seconds the host's clock is ahead of this machine's, and the margin of error."""
    readings = []
    for _ in range(_CLOCK_READINGS):
        before, theirs, after = time.time(), session.call(machine.clock), time.time()
        readings.append((theirs - (before + after) / 2, (after - before) / 2))
    return min(readings, key=lambda reading: reading[1])

"""`plait cluster check`: whether a job would run, and if not, why not."""

from plait.cluster._hosts.check.all_reduce import check_all_reduce
from plait.cluster._hosts.check.extras import check_device, check_frameworks
from plait.cluster._hosts.check.finding import Finding
from plait.cluster._hosts.check.logins import check_login, check_trust
from plait.cluster._hosts.check.machines import check_clock, check_system, check_user
from plait.cluster._hosts.check.network import check_network
from plait.cluster._hosts.check.shared import check_shared
from plait.cluster._hosts.check.software import (
    check_mpi,
    check_plait,
    check_python,
    survey_software,
)
from plait.cluster._hosts.file import Cluster
from plait.cluster._hosts.remote import machine
from plait.cluster._hosts.session import Sessions
from plait.cluster._hosts.validators import DEVICES, FRAMEWORKS

_NEEDED_BY_MPI = ("login", "trust", "system", "python", "plait", "mpi", "network")
CHECKS = (*_NEEDED_BY_MPI, "user", "clock", "shared", "all-reduce", *DEVICES, *FRAMEWORKS)


def check_cluster(cluster: Cluster) -> list[Finding]:
    """At least one finding for each check on each host, in the order of `CHECKS` and the file."""
    with Sessions(cluster) as sessions:
        machines, _ = sessions.each(lambda host: sessions[host].call(machine.describe))
        installed, errors = survey_software(sessions)
        findings = [
            *check_trust(sessions),
            *(check_system(cluster, machines) if machines else ()),
            *check_python(cluster, installed, errors),
            *check_plait(cluster, installed),
            *check_mpi(cluster, installed),
            *check_network(sessions),
            *(check_user(machines) if machines else ()),
            *check_clock(sessions),
            *check_shared(sessions),
            *(finding for kind in DEVICES for finding in check_device(sessions, kind)),
            *check_frameworks(sessions, installed),
        ]
        sessions.drop_lost_hosts()
        findings = [it for it in findings if it.host not in sessions.refused]
        findings += check_login(sessions)
        if not any(it.state == "failed" and it.check in _NEEDED_BY_MPI for it in findings):
            findings += check_all_reduce(sessions)
    return _in_order(cluster, findings)


def _in_order(cluster: Cluster, findings: list[Finding]) -> list[Finding]:
    cells: dict[tuple[str, str], list[Finding]] = {
        (name, host): [] for name in CHECKS for host in cluster.names
    }
    for finding in findings:
        cells[finding.check, finding.host].append(finding)
    return [it for cell, own in cells.items() for it in own or [Finding(*cell, "skipped", "")]]

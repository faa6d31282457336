"""`plait cluster setup`: finding what the hosts lack, and making only those changes."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from plait.cluster._hosts.check.finding import command
from plait.cluster._hosts.check.logins import Refusal, check_login, own_options
from plait.cluster._hosts.check.machines import check_user
from plait.cluster._hosts.file import Cluster
from plait.cluster._hosts.session import Session, Sessions, local_session
from plait.cluster._hosts.setup.admin import Admin
from plait.cluster._hosts.setup.install import Installation
from plait.cluster._hosts.setup.plan import Plan
from plait.cluster._hosts.setup.share import Share
from plait.cluster._hosts.setup.trust import Trust
from plait.cluster._hosts.setup.wheels import Wheels

_WORTH_ASKING = (Refusal.UNKNOWN_HOST_KEY, Refusal.DENIED)


@contextlib.contextmanager
def planner(cluster: Cluster, wheel: Path | None, may_ask: bool) -> Iterator[Callable[[], Plan]]:
    """Log in to the hosts, and yield a function that makes a plan from their current state.

    With `may_ask`, ssh can ask for a password or about a new host's key.
    """
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="plait-wheels-"))
        wheels = Wheels(wheel, cluster.mpi == "bundled", Path(folder))
        sessions, here = cleanup.enter_context(Sessions(cluster)), None
        if may_ask and (hosts := _worth_asking(sessions)):
            for host in hosts:
                sessions.log_in_asking(host)
            here = cleanup.enter_context(contextlib.closing(local_session()))
        yield lambda: _plan(sessions, here, wheels)


def _plan(sessions: Sessions, here: Session | None, wheels: Wheels) -> Plan:
    plan, cluster = Plan(), sessions.cluster
    sessions.drop_lost_hosts()
    if sessions.refused:  # A plan that left these hosts out could drop them from the NFS export.
        asking = _worth_asking(sessions)
        for finding in check_login(sessions):
            if finding.host in asking:
                cause = f"{finding.cause}. Run setup in a terminal, where ssh can ask, or else"
                mend = command("ssh-copy-id", *own_options(cluster, finding.host), finding.host)
                plan.add_manual("login", finding.host, cause, mend)
            elif finding.state == "failed":
                plan.manual.append(finding)
        return plan
    admin = Admin(sessions, plan)
    plan.manual += [finding for finding in check_user(admin.machines) if finding.state == "failed"]
    Trust(sessions, here, plan).plan()
    shared_by = Share(sessions, cluster.shared, admin, plan).plan() if cluster.shared else []
    Installation(sessions, wheels, admin, plan).plan(shared_by)
    return plan


def _worth_asking(sessions: Sessions) -> list[str]:
    refused = sessions.refused.items()
    return [host for host, error in refused if Refusal.of(error.full_text) in _WORTH_ASKING]

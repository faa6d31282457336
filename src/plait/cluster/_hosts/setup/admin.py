"""Steps that need root. Where `sudo -n` is refused, they are left to a person."""

import shlex
from collections.abc import Sequence

from plait.cluster._hosts.check.finding import Mend
from plait.cluster._hosts.remote import machine
from plait.cluster._hosts.remote.folders import Folder
from plait.cluster._hosts.session import Sessions
from plait.cluster._hosts.setup.plan import Plan, Step
from plait.cluster._hosts.ssh import on_each

_SECONDS = 900


class Admin:
    def __init__(self, sessions: Sessions, plan: Plan) -> None:
        self._sessions, self._plan = sessions, plan
        self.machines = on_each(sessions, lambda host: sessions[host].call(machine.describe))
        self._may_sudo: dict[str, bool] = {}

    def run(
        self, topic: str, host: str, what: str, script: str, needs: Sequence[Step] = ()
    ) -> Step:
        session, is_root = self._sessions[host], self.machines[host]["uid"] == 0
        argv = [*([] if is_root else ["sudo", "-n"]), "sh", "-ec", script]
        step = Step(topic, host, what, lambda: session.run(argv, "", _SECONDS), needs, script)
        # Asked only when needed, and once: a refusal may be reported to an administrator.
        if host not in self._may_sudo:
            self._may_sudo[host] = is_root or session.call(machine.succeeds, ["sudo", "-n", "true"])
        if self._may_sudo[host]:
            return self._plan.add(step)
        mend = Mend(f"sudo sh -ec {shlex.quote(script)}", host)
        self._plan.add_manual(topic, host, f"`sudo -n` is refused, so setup cannot {what}", mend)
        return step

    def has(self, host: str, program: str) -> bool:
        return self._sessions[host].call(machine.which, program) is not None

    def provide(self, host: str, program: str, *packages: str) -> list[Step]:
        """The step that installs Debian's `packages`, if `program` is missing."""
        if self.has(host, program):
            return []
        what = f"install {' and '.join(packages)}"
        if not self.has(host, "apt-get"):
            cause = f"{program} is missing, and setup installs only with apt-get"
            mend = Mend(f"sudo dnf install '*bin/{program}'", host)
            self._plan.add_manual("packages", host, cause, mend)
            return [Step("packages", host, what, lambda: None)]
        script = (
            "apt-get update -qq\n"
            "DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-remove "
            f"--no-install-recommends {shlex.join(packages)}"
        )
        return [self.run("packages", host, what, script)]

    def make_folder(self, topic: str, host: str, path: str, folder: Folder) -> list[Step]:
        """The step that gives the user this folder, which must be absent, empty or theirs."""
        session, user = self._sessions[host], self.machines[host]
        if not folder["writable"]:
            script = f"install -d -o {user['uid']} -g {user['gid']} {shlex.quote(path)}"
            return [self.run(topic, host, f"make {path}, owned by {user['user']}", script)]
        if folder["exists"]:
            return []
        step = Step(topic, host, f"make {path}", lambda: session.run(["mkdir", "-p", path]))
        return [self._plan.add(step)]


def add_line(line: str, path: str) -> str:
    """A script that appends the line, if the file lacks it."""
    line, path = shlex.quote(line), shlex.quote(path)
    return f"grep -qsxF -e {line} {path} || printf '\\n%s\\n' {line} >>{path}"

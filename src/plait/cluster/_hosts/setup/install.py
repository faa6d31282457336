"""plait and MPI, at the same path on every host."""

import base64
import functools
import posixpath
import re
import sys
from collections.abc import Sequence

from plait.cluster._hosts.check.finding import Mend, command, edit_cluster_file
from plait.cluster._hosts.check.software import other_python, survey_software
from plait.cluster._hosts.remote import folders, machine, software
from plait.cluster._hosts.remote.software import Software
from plait.cluster._hosts.session import HostError, Sessions
from plait.cluster._hosts.setup.admin import Admin
from plait.cluster._hosts.setup.plan import Plan, Step
from plait.cluster._hosts.setup.trust import HERE
from plait.cluster._hosts.setup.wheels import Wheels

_BYTES_A_REQUEST = 1 << 22
_SECONDS = 600
_ELSEWHERE = "Set `python` to a new path, such as /opt/plait/bin/python"


class Installation:
    def __init__(self, sessions: Sessions, wheels: Wheels, admin: Admin, plan: Plan) -> None:
        self._sessions, self._wheels, self._admin, self._plan = sessions, wheels, admin, plan
        self._cluster, self._python = sessions.cluster, sessions.cluster.python
        self._prefix = posixpath.dirname(posixpath.dirname(self._python))
        self._installed, self._errors = survey_software(sessions)

    def plan(self, shared_by: Sequence[Step] | None) -> None:
        """`shared_by` is what `Share.plan` returned."""
        hosts, shared = list(self._sessions), self._cluster.shared
        if self._cluster.mpi == "system":
            for host in hosts:
                self._admin.provide(host, "mpirun", "openmpi-bin")
        needs: Sequence[Step] = []
        if shared and posixpath.commonpath([shared, self._python]) == shared:
            if shared_by is None:
                return
            hosts, needs = list(self._installed or hosts)[:1], shared_by
        for host in hosts:
            if not self._is_complete(self._installed.get(host)) and self._can_use_wheels(host):
                self._plan_for(host, needs)

    def _is_complete(self, facts: Software | None) -> bool:
        not_from_wheels = {"mpirun"} if self._cluster.mpi == "system" else set()
        return (
            facts is not None
            and facts["errors"].keys() <= not_from_wheels
            and self._wheels.match_installed(facts["plait"])
        )

    def _can_use_wheels(self, host: str) -> bool:
        theirs, ours = self._admin.machines[host]["system"], machine.describe()["system"]
        if theirs != ours:
            cause = f"it is {theirs}, and wheels built here are for {ours}. Run setup there"
            self._plan.add_manual(
                "plait", host, cause, command("plait", "cluster", "setup", on=host)
            )
        elif self._wheels.source is None:
            cause = "it needs plait, and the source of this one is gone. Build a wheel, for --wheel"
            self._plan.add_manual("plait", host, cause, Mend("pip wheel --no-deps CLONE_OF_PLAIT"))
        return theirs == ours and self._wheels.source is not None

    def _plan_for(self, host: str, needs: Sequence[Step]) -> None:
        facts, edit = self._installed.get(host), edit_cluster_file(self._cluster)
        replace = not (facts and self._wheels.match_installed(facts["plait"]))
        if facts is None:
            if environment := self._make_environment(host, needs):
                self._install(host, replace, [environment])
        elif facts["abi"] != software.abi():
            expected = f"{software.abi()} on this machine"
            self._plan.manual.append(other_python(self._cluster, host, facts["abi"], expected))
        elif not facts["writable"]:
            cause = f"{self._python} is not the user's to install into. {_ELSEWHERE}"
            self._plan.add_manual("plait", host, cause, edit)
        elif replace and facts["plait"] and facts["plait"]["editable"]:
            cause = f"its plait differs, but runs from a clone, which setup keeps. {_ELSEWHERE}"
            self._plan.add_manual("plait", host, cause, edit)
        else:
            self._install(host, replace, needs)

    def _make_environment(self, host: str, needs: Sequence[Step]) -> Step | None:
        session, abi = self._sessions[host], software.abi()
        folder = session.call(folders.describe, self._prefix)
        usual_names = rf".+/bin/python(3|{re.escape(abi)})?"
        if not (folder["empty"] and re.fullmatch(usual_names, self._python)):
            cause = (
                f"cannot run {self._python} ({self._errors[host]}), and setup makes only a "
                f"FOLDER/bin/python whose folder is new or empty. {_ELSEWHERE}"
            )
            self._plan.add_manual("python", host, cause, edit_cluster_file(self._cluster))
            return None
        base = self._base_python(host)
        if base is None:
            mend = command("sudo", "apt-get", "install", f"python{abi}", on=host)
            self._plan.add_manual(
                "python", host, f"it has no Python {abi}, as this machine has", mend
            )
            return None
        made = needs or self._admin.make_folder("folder", host, self._prefix, folder)
        # pip is sent with the wheels, because Debian's Python lacks `ensurepip`.
        act = functools.partial(session.run, [base, "-m", "venv", "--without-pip", self._prefix])
        what = f"make the environment {self._prefix} from {base}"
        return self._plan.add(
            Step("environment", host, what, act, made, alone=bool(folder["mount"]))
        )

    def _base_python(self, host: str) -> str | None:
        abi = software.abi()
        for python in (f"{sys.base_prefix}/bin/python{abi}", f"python{abi}", "python3"):
            try:
                if self._sessions[host].call_in(python, software.abi) == abi:
                    return python
            except HostError:
                continue
        return None

    def _install(self, host: str, replace: bool, needs: Sequence[Step]) -> None:
        if not all(step in self._plan.steps for step in needs):
            return
        mpi = " and Open MPI" if self._cluster.mpi == "bundled" else ""
        what = f"install plait{mpi} into {self._prefix}"
        act = functools.partial(self._send_and_install, host, replace)
        alone = bool(self._sessions[host].call(folders.describe, self._prefix)["mount"])
        self._plan.add(Step("plait", host, what, act, [*needs, self._gathering], alone=alone))

    @functools.cached_property
    def _gathering(self) -> Step:
        what = f"gather wheels of {self._wheels.source} and what it needs"
        return self._plan.add(Step("wheels", HERE, what, self._wheels.gather))

    def _send_and_install(self, host: str, replace: bool) -> None:
        session, paths = self._sessions[host], {}
        folder = session.call(folders.scratch_folder)
        for wheel in self._wheels.files():
            paths[wheel.name.partition("-")[0]] = path = f"{folder}/{wheel.name}"
            with wheel.open("rb") as file:
                while chunk := file.read(_BYTES_A_REQUEST):
                    encoded = base64.b64encode(chunk).decode()
                    session.call(folders.append, path, encoded, seconds=_SECONDS)
        pip = [self._python, f"{paths['pip']}/pip", "install", "--isolated", "--quiet"]
        pip += ["--no-index", "--find-links", folder, "--no-compile"]
        if replace:
            session.run([*pip, "--force-reinstall", "--no-deps", paths["plait"]], "", _SECONDS)
        session.run([*pip, *self._wheels.requirements], "", _SECONDS)

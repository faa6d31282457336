"""The shared folder: which host holds it, and mounting it on the others."""

import re
import shlex
from collections.abc import Sequence

from plait.cluster._hosts.check.finding import command
from plait.cluster._hosts.check.network import Networks
from plait.cluster._hosts.check.shared import SECONDS_TO_ANSWER, unusable
from plait.cluster._hosts.remote import folders
from plait.cluster._hosts.remote.folders import Mount
from plait.cluster._hosts.session import Sessions
from plait.cluster._hosts.setup.admin import Admin, add_line
from plait.cluster._hosts.setup.export import Export, in_octal, kernel_has
from plait.cluster._hosts.setup.plan import Plan, Step
from plait.cluster._hosts.ssh import ssh_command


class Share:
    def __init__(self, sessions: Sessions, path: str, admin: Admin, plan: Plan) -> None:
        self._sessions, self._path, self._admin, self._plan = sessions, path, admin, plan
        self._folders, self._errors = sessions.each(
            lambda host: sessions[host].call(folders.describe, path, seconds=SECONDS_TO_ANSWER)
        )
        self._mounts = {host: it["mount"] for host, it in self._folders.items() if it["mount"]}
        self._networks = Networks(sessions)

    def plan(self) -> list[Step] | None:
        """The steps after which every host has the folder. None if a person must act first."""
        cluster, problems = self._sessions.cluster, len(self._plan.manual)
        self._plan.manual += [unusable(cluster, *failure) for failure in self._errors.items()]
        if self._errors:
            return None
        unmounted = [host for host in self._sessions if host not in self._mounts]
        if not self._mounts:
            with_files = [host for host in unmounted if not self._folders[host]["empty"]]
            steps = self._serve_from((with_files or unmounted)[0], unmounted)
        elif server := self._server_among(unmounted):
            steps = self._serve_from(server, unmounted)
        else:
            steps = self._join(*next(iter(self._mounts.items())), unmounted)
        return steps if len(self._plan.manual) == problems else None

    def _server_among(self, hosts: list[str]) -> str | None:
        """The host that serves the existing mounts, which may know it by another name."""
        client, mount = next(iter(self._mounts.items()))
        if not mount["server"]:
            return None
        address = self._sessions[client].call(folders.address_of, mount["server"])
        for host in hosts:
            own = [str(interface.ip) for interface in self._networks.interfaces.get(host, ())]
            if host == mount["server"] or address in own:
                return host
        return None

    def _serve_from(self, server: str, unmounted: list[str]) -> list[Step]:
        held, path = self._folders[server], self._path
        if not (held["writable"] or held["empty"]):
            user = self._admin.machines[server]["user"]
            mend = command("sudo", "chown", user, path, on=server)
            self._plan.add_manual("shared", server, f"{path} has files, and is not writable", mend)
            return []
        clients = [
            host
            for host in unmounted
            if self._folders[host]["identity"] != held["identity"] and self._is_clear(host)
        ]
        steps = self._admin.make_folder("folder", server, path, held)
        export = Export(self._sessions[server], server, path)
        if not (clients or export.is_managed_by_plait):
            return steps
        if missing := list(self._networks.missing_addresses()):
            self._plan.manual += missing
            return steps
        addresses = self._networks.addresses
        exported = export.plan(self._admin, addresses, steps)
        source = f"{addresses[server]}:{path}"
        return steps + [
            self._mount_nfs(host, source, path, [*steps, *exported])
            if kernel_has(self._sessions[host], "nfs")
            else self._mount_sshfs(host, server, steps)
            for host in clients
        ]

    def _join(self, member: str, mount: Mount, unmounted: list[str]) -> list[Step]:
        """Give the others a share that one host has from outside the cluster."""
        steps, kind, source, point = [], mount["type"], mount["source"], mount["point"]
        for host in unmounted:
            if kind.startswith("nfs") and kernel_has(self._sessions[host], "nfs"):
                if self._is_clear(host, point):
                    steps.append(self._mount_nfs(host, source, point, []))
            else:
                cause = f"{member} has {point} from {source}, which setup cannot mount here"
                mend = command("sudo", "mount", "-t", kind, source, point, on=host)
                self._plan.add_manual("shared", host, cause, mend)
        folder = self._folders[member]
        if not folder["exists"] and folder["writable"]:
            steps += self._admin.make_folder("folder", member, self._path, folder)
        elif not folder["writable"]:
            user = self._admin.machines[member]["user"]
            cause = f"{user} cannot write to {self._path}; fix that where {source} is served"
            mend = command("sudo", "install", "-d", "-o", user, self._path, on=mount["server"])
            self._plan.add_manual("shared", member, cause, mend)
        return steps

    def _is_clear(self, host: str, point: str | None = None) -> bool:
        point = point or self._path
        if self._sessions[host].call(folders.describe, point)["empty"]:
            return True
        cause = f"{point} has files of its own, which a mount would hide"
        mend = command("sudo", "mv", "-T", point, f"{point}.old", on=host)
        self._plan.add_manual("shared", host, cause, mend)
        return False

    def _mount_nfs(self, host: str, source: str, point: str, needs: Sequence[Step]) -> Step:
        needs = [*needs, *self._admin.provide(host, "mount.nfs", "nfs-common")]
        what = f"mount {source} by NFS, now and at each boot"
        return self._admin.run("mount", host, what, nfs_mount_script(source, point), needs)

    def _mount_sshfs(self, host: str, server: str, needs: Sequence[Step]) -> Step:
        needs = [
            *needs,
            *self._admin.provide(host, "sshfs", "sshfs"),
            *self._admin.make_folder("folder", host, self._path, self._folders[host]),
        ]
        # sshfs splits its ssh command at spaces, after FUSE has split the options at commas.
        words = ssh_command(self._sessions.cluster, server)
        ssh = " ".join(_escaped(r" \\", word) for word in words)
        options = "reconnect,dir_cache=no,ssh_command=" + _escaped(r",\\", ssh)
        argv = ["sshfs", "-o", options, f"{server}:{self._path}", self._path]
        what = f"mount {server}:{self._path} by sshfs, since the kernel has no NFS"
        session = self._sessions[host]
        return self._plan.add(Step("mount", host, what, lambda: session.run(argv), needs))


def nfs_mount_script(source: str, point: str) -> str:
    """The script adds a line to fstab only if the mount has worked and has no line yet."""
    # Without `lookupcache`, a file that another host has just made can stay unseen for a minute.
    options, field = "_netdev,nofail,lookupcache=positive", in_octal(point)
    entry = f"{in_octal(source)} {field} nfs {options} 0 0"
    place = shlex.quote(point)
    return (
        f"mkdir -p {place}\n"
        f"if findmnt --fstab --mountpoint {place} >/dev/null; then mount {place}; else\n"
        f"  mount -t nfs -o {options},retry=0 {shlex.quote(source)} {place}\n"
        f"  {add_line(entry, '/etc/fstab')}\nfi"
    )


def _escaped(letters: str, text: str) -> str:
    return re.sub(f"[{letters}]", r"\\\g<0>", text)

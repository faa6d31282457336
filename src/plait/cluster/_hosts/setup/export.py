"""An NFS export to the listed hosts alone, with root squashed.

The server is the kernel's, or else NFS-Ganesha. The export lies in a file of plait's own.
"""

import posixpath
import re
import shlex
import zlib
from collections.abc import Iterable, Sequence

from plait.cluster._hosts.check.finding import listed
from plait.cluster._hosts.remote import machine
from plait.cluster._hosts.session import Session
from plait.cluster._hosts.setup.admin import Admin, add_line
from plait.cluster._hosts.setup.plan import Step

_GANESHA_CONF = "/etc/ganesha/ganesha.conf"
_START_KERNEL_SERVER = """\
if [ -d /run/systemd/system ]; then systemctl enable --now nfs-server
else service nfs-kernel-server start; fi
exportfs -ra"""
_START_GANESHA = """\
if [ -d /run/systemd/system ]; then
  systemctl enable nfs-ganesha; systemctl reload-or-restart nfs-ganesha
elif pid=$(pidof ganesha.nfsd); then kill -HUP $pid
else
  pidof -q rpcbind || rpcbind
  mkdir -p /run/ganesha; ganesha.nfsd -L /var/log/ganesha/ganesha.log
fi"""


class Export:
    def __init__(self, session: Session, host: str, folder: str) -> None:
        self._session, self._host, self._folder = session, host, folder
        # Both NFS servers need the same port, so keep whichever is already running.
        self._ganesha_runs = session.call(machine.succeeds, ["pidof", "ganesha.nfsd"])
        self._in_kernel = kernel_has(session, "nfsd") and not self._ganesha_runs
        name = f"plait-{zlib.crc32(folder.encode()):08x}"
        self._path = (
            f"/etc/exports.d/{name}.exports" if self._in_kernel else f"/etc/ganesha/{name}.conf"
        )
        self._text = session.call(machine.read, self._path)

    @property
    def is_managed_by_plait(self) -> bool:
        return self._text is not None

    def is_exported_by_user(self) -> bool:
        """Whether the user's own settings export the folder, or one above it."""
        files = ["/etc/exports", "/etc/exports.d/*.exports"] if self._in_kernel else [_GANESHA_CONF]
        text = "\n".join(self._session.call(machine.read, file) or "" for file in files)
        folders = exported_folders(text)
        return any(posixpath.commonpath([it, self._folder]) == it for it in folders)

    def plan(self, admin: Admin, clients: dict[str, str], needs: Sequence[Step]) -> list[Step]:
        """`clients` has each host's address."""
        if not self.is_managed_by_plait and self.is_exported_by_user():
            return []
        if self._in_kernel:
            text = exports_line(self._folder, clients.values())
            table = self._session.call(machine.read, "/var/lib/nfs/etab") or ""
            running, start = self._folder in exported_folders(table), _START_KERNEL_SERVER
            server = ["exportfs", "nfs-kernel-server"]
        else:
            text, running = ganesha_block(self._folder, clients.values()), self._ganesha_runs
            include = add_line(f'%include "{self._path}"', _GANESHA_CONF)
            start = f"{include}\n{_START_GANESHA}"
            server = ["ganesha.nfsd", "nfs-ganesha", "nfs-ganesha-vfs"]
        if running and self._text == f"{text}\n":
            return []
        needs = [*needs, *admin.provide(self._host, *server)]
        script = (
            f"mkdir -p {posixpath.dirname(self._path)}\n"
            f"printf '%s\\n' {shlex.quote(text)} >{self._path}\n"
            f"chmod 644 {self._path}\n{start}"
        )
        what = f"export {self._folder} by NFS to {listed(clients)}, with root squashed"
        return [admin.run("export", self._host, what, script, needs)]


def kernel_has(session: Session, file_system: str) -> bool:
    """Whether the file system is built into the kernel, or is available as a module."""
    loaded = (session.call(machine.read, "/proc/filesystems") or "").split()
    modprobe = session.call(machine.which, "modprobe") or "modprobe"
    return file_system in loaded or session.call(machine.succeeds, [modprobe, "-n", file_system])


def exports_line(folder: str, addresses: Iterable[str]) -> str:
    clients = (f"{address}(rw,sync,root_squash,no_subtree_check)" for address in addresses)
    return " ".join([in_octal(folder), *clients])


def ganesha_block(folder: str, addresses: Iterable[str]) -> str:
    path = '"' + re.sub(r'["\\]', r"\\\g<0>", folder) + '"'
    number = 1000 + zlib.crc32(folder.encode()) % 60_000  # Above the ids that people choose.
    return (
        f"EXPORT {{\n  Export_Id = {number}; Path = {path}; Pseudo = {path};\n"
        "  Protocols = 4; SecType = sys; PrivilegedPort = true; FSAL { Name = VFS; }\n"
        "  Access_Type = None; Squash = Root_Squash;\n"
        f"  CLIENT {{ Clients = {', '.join(addresses)}; Access_Type = RW; }}\n}}"
    )


def exported_folders(text: str) -> list[str]:
    """The folders that an exports file, or Ganesha's configuration, lists."""
    text = re.sub(r"(?m)(^|\s)#.*", "", text)
    starts = r'(?im)(?:^[ \t]*|\bPath\s*=\s*)(?:"(/[^"\n]*)"|(/[^\s;]*))'
    paths = [(quoted or bare).encode() for quoted, bare in re.findall(starts, text)]
    paths = [re.sub(rb"\\([0-3][0-7]{2})", lambda it: bytes([int(it[1], 8)]), it) for it in paths]
    return [posixpath.normpath(path.decode(errors="replace")) for path in paths]


def in_octal(field: str) -> str:
    """`field` with special characters as the octal escapes of /etc/exports and /etc/fstab."""
    return re.sub(r'[\s"#\\]', lambda match: f"\\{ord(match[0]):03o}", field, flags=re.ASCII)

"""Where a folder lies, and files that last only as long as the session."""

from __future__ import annotations

import base64
import contextlib
import os
import re
import shutil
import socket
import tempfile
import time
from pathlib import Path
from typing import TypedDict

CLEANUP = contextlib.ExitStack()
_NETWORK_TYPES = re.compile(
    r"nfs4?|cifs|smb3|lustre|gpfs|ceph|beegfs|afs|9p|virtiofs|wekafs|panfs|gfs2|ocfs2"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|juicefs)"
)


class Mount(TypedDict):
    type: str
    source: str
    point: str
    server: str | None


class Folder(TypedDict):
    """For a folder that is not there, `writable` and `mount` are of the nearest one above it."""

    exists: bool
    empty: bool
    writable: bool
    identity: str
    mount: Mount | None


def describe(path: str) -> Folder:
    folder = nearest = Path(os.path.realpath(os.path.expanduser(path)))
    while True:
        try:
            status = nearest.stat()
            break
        except (FileNotFoundError, PermissionError):
            nearest = nearest.parent
    with os.scandir(nearest) if nearest == folder else contextlib.nullcontext(()) as entries:
        empty = all(entry.name == "lost+found" for entry in entries)
    kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return {
        "exists": nearest == folder,
        "empty": empty,
        "writable": os.access(nearest, os.W_OK),
        # Containers on one machine can share a folder with no network.
        "identity": f"{kernel} {status.st_dev} {status.st_ino}",
        "mount": network_mount(str(nearest), Path("/proc/self/mounts").read_text(errors="replace")),
    }


def network_mount(path: str, mounts: str) -> Mount | None:
    """The mount that holds `path`, if it comes over a network."""
    rows = [[_unescaped(field) for field in line.split(" ")] for line in mounts.splitlines()]
    holding = [row for row in rows if os.path.commonpath([row[1], path]) == row[1]]
    if not holding:
        return None
    source, point, kind, options = max(reversed(holding), key=lambda row: len(row[1]))[:4]
    if not _NETWORK_TYPES.fullmatch(kind):
        return None
    address = re.search(r"(?:^|,)addr=([^,]+)", options)
    server = address[1] if address else None
    if not server and kind == "fuse.sshfs":
        server = source.partition(":")[0].rpartition("@")[2]
    return {"type": kind, "source": source, "point": point, "server": server}


def address_of(name: str) -> str:
    with contextlib.suppress(OSError):
        return socket.gethostbyname(name)
    return name


def write_probe(path: str) -> None:
    with open(path, "x", encoding="utf-8") as file:
        CLEANUP.callback(os.remove, path)
        file.write(os.path.basename(path))
        file.flush()
        os.fsync(file.fileno())


def unreadable_probes(paths: list[str], seconds: float) -> list[str]:
    deadline = time.monotonic() + seconds
    while (
        paths := [path for path in paths if not _is_probe(path)]
    ) and time.monotonic() < deadline:
        time.sleep(0.2)
    return paths


def scratch_folder() -> str:
    folder = tempfile.mkdtemp(prefix="plait-")
    CLEANUP.callback(shutil.rmtree, folder)
    return folder


def append(path: str, encoded: str) -> None:
    with open(path, "ab") as file:
        file.write(base64.b64decode(encoded))


def _is_probe(path: str) -> bool:
    with contextlib.suppress(OSError):
        return Path(path).read_text(encoding="utf-8") == os.path.basename(path)
    return False


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)

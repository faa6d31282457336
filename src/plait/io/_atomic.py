"""Replacing a file atomically: write a hidden draft beside it, and then rename the draft.

A writer holds a lock on its draft. The system frees that lock when the process dies, which is how a
later save recognises the draft of a killed one, and removes it.
"""

import fcntl
import os
import secrets
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# Some network file systems do not share locks between hosts, so another host's draft is left
# alone until it has been idle for this long.
_IDLE_SECONDS = 3600


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk, or else vanishes."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():  # A device or a pipe would be replaced.
        raise OSError(f"[save] expected the path of an ordinary file, got {os.fspath(path)}")
    prefix = f".plait-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
    _remove_abandoned_drafts(target.parent, prefix)
    draft = target.with_name(f"{prefix}{secrets.token_hex(8)}.tmp")
    try:
        # The old file may be private, so the draft stays private until it takes that file's mode.
        with _create_locked(draft, 0o600 if target.exists() else 0o666) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            _copy_permissions(target, draft)
            draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()
    # The rename outlasts a power cut only once its folder is written too. Not every system can.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _create_locked(draft: Path, mode: int) -> BinaryIO:
    while True:
        file = open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        with suppress(OSError):  # Where there are no locks, no draft is ever removed.
            fcntl.flock(file, fcntl.LOCK_EX)
        if draft.exists():
            return file
        file.close()  # Another save removed it in the moment before it was locked.


def _copy_permissions(target: Path, draft: Path) -> None:
    with suppress(FileNotFoundError):
        old = target.stat()
        with suppress(OSError):  # Only a member of the group may do this.
            os.chown(draft, -1, old.st_gid)
        draft.chmod(stat.S_IMODE(old.st_mode))


def _remove_abandoned_drafts(folder: Path, this_host: str) -> None:
    with suppress(OSError):
        for draft in folder.glob(".plait-*.tmp"):
            with suppress(OSError):
                status = draft.lstat()
                idle = time.time() - status.st_mtime > _IDLE_SECONDS
                if stat.S_ISREG(status.st_mode) and (idle or draft.name.startswith(this_host)):
                    with draft.open("rb") as file:
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Fails if it is in use.
                        draft.unlink()

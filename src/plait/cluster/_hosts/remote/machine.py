"""What a host is, and running programs on it."""

from __future__ import annotations

import contextlib
import glob
import os
import platform
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import TypedDict

_ADMIN_PATH = "/usr/local/sbin:/usr/sbin:/sbin"


class Machine(TypedDict):
    system: str
    release: str
    user: str
    uid: int
    gid: int


def describe() -> Machine:
    lines = (read("/etc/os-release") or "").splitlines()
    names = [line.partition("=")[2].strip('"') for line in lines if line.startswith("PRETTY_NAME=")]
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "release": names[0] if names else platform.release(),
        "user": pwd.getpwuid(os.getuid()).pw_name,
        "uid": os.getuid(),
        "gid": os.getgid(),
    }


def clock() -> float:
    return time.time()


def cuda_devices() -> list[str]:
    if not which("nvidia-smi"):
        return []
    return run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], "", 20).splitlines()


def cann_devices() -> list[str]:
    return ["Ascend" for _ in glob.glob("/dev/davinci[0-9]*")]


def which(program: str) -> str | None:
    return shutil.which(program) or shutil.which(program, path=_ADMIN_PATH)


def read(pattern: str) -> str | None:
    """The text of the files that match, or None if none can be read."""
    texts = []
    for path in sorted(glob.glob(pattern)):
        with contextlib.suppress(OSError):
            texts.append(Path(path).read_text(encoding="utf-8", errors="replace"))
    return "\n".join(texts) if texts else None


def succeeds(argv: list[str]) -> bool:
    try:
        run(argv, "", 20)
    except (OSError, RuntimeError):
        return False
    return True


def run(argv: list[str], text: str, seconds: float) -> str:
    """The output of a program that must succeed, given `text` as its input."""
    # The output goes to files, because a daemon that the program starts would keep a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            process.communicate(text.encode(), seconds)
        except subprocess.TimeoutExpired:
            for ending in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, ending)
                    process.wait(2)
            raise RuntimeError(f"not finished after {seconds:g} s") from None
        output.seek(0)
        errors.seek(0)
        said, complained = (file.read().decode(errors="replace") for file in (output, errors))
    if process.returncode:
        raise RuntimeError(complained.strip() or said.strip() or f"exit code {process.returncode}")
    return said

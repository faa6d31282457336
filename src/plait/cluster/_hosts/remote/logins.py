"""The user's SSH keys, and logins from this host to the others. No private key is ever returned."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

# By default sshd drops connections once ten are logging in.
_AT_ONCE = 3
_KEY_TYPES = ("ed25519", "ecdsa", "rsa")


class Route(TypedDict):
    """What ssh would use for one peer. `public` is None if `key` has yet to be made."""

    known_as: str
    known_hosts: str
    key: str | None
    public: str | None
    sources: list[str]  # This host's addresses on the way. Unknown if the login is proxied.


class Account(TypedDict):
    identity: str
    client: list[str]  # The address that this login came from, if it is known.
    authorized_keys: str
    authorized: str
    host_keys: list[str]


def try_each(commands: dict[str, list[str]]) -> dict[str, str]:
    """ssh's error output for each login that failed."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        results = dict(zip(commands, pool.map(_run, commands.values())))  # noqa: B905
    return {
        peer: result.stderr or f"exit code {result.returncode}"
        for peer, result in results.items()
        if result.returncode
    }


def account() -> Account:
    home = Path.home()
    authorized = home / ".ssh/authorized_keys"
    return {
        "identity": f"{platform.node()} {home.stat().st_dev} {home.stat().st_ino}",
        "client": os.environ.get("SSH_CLIENT", "").split()[:1],
        "authorized_keys": str(authorized),
        "authorized": authorized.read_text(errors="replace") if authorized.exists() else "",
        "host_keys": [
            _without_comment(path.read_text())
            for path in sorted(Path("/etc/ssh").glob("ssh_host_*_key.pub"))
        ],
    }


def route(ssh: list[str], peer: str) -> Route:
    result = _run([*ssh, "-G", "--", peer])
    if result.returncode:
        raise RuntimeError(result.stderr)
    pairs = [line.partition(" ")[::2] for line in result.stdout.splitlines()]
    settings = dict(pairs)
    name, port = settings["hostname"], settings["port"]
    known_as = settings.get("hostkeyalias") or (name if port == "22" else f"[{name}]:{port}")
    # ssh prints the list unquoted, so only a slash or a tilde shows where a path starts.
    known_hosts = settings["userknownhostsfile"].split(" /")[0].split(" ~")[0]
    keys = [os.path.expanduser(value) for key, value in pairs if key == "identityfile"]
    key, public = _choose_key([key for key in keys if "%" not in key and "_sk" not in key])
    return {
        "known_as": known_as,
        "known_hosts": os.path.expanduser(known_hosts),
        "key": key,
        "public": public,
        "sources": [] if settings.keys() & {"proxyjump", "proxycommand"} else _sources(settings),
    }


def public_key(path: str) -> str | None:
    """None if the key needs a passphrase, or is no key."""
    result = _run(["ssh-keygen", "-y", "-P", "", "-f", path])
    if "UNPROTECTED PRIVATE KEY FILE" in result.stderr and os.path.exists(f"{path}.pub"):
        return _without_comment(Path(f"{path}.pub").read_text(errors="replace"))
    return None if result.returncode else _without_comment(result.stdout)


def make_key(path: str) -> None:
    if os.path.lexists(path):  # Another host with the same home has made it.
        return
    Path(path).parent.mkdir(mode=0o700, exist_ok=True)
    comment = f"plait@{platform.node()}"
    result = _run(["ssh-keygen", "-q", "-t", _type_of(path), "-N", "", "-C", comment, "-f", path])
    if result.returncode:
        raise RuntimeError(result.stderr)


def add_lines(path: str, lines: list[str]) -> None:
    """Append the lines that the file lacks."""
    Path(path).parent.mkdir(mode=0o700, exist_ok=True)
    with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.seek(0)
        old = file.read()
        present = set(old.splitlines())
        new = [line for line in dict.fromkeys(map(str.encode, lines)) if line not in present]
        if new:
            file.write(b"\n" if old and not old.endswith(b"\n") else b"")
            file.write(b"\n".join(new) + b"\n")


def replace_lines(path: str, replacements: dict[str, str]) -> None:
    """The file changes at one stroke, since a half-written one could lock the user out."""
    path = os.path.realpath(path)
    new = {old.encode(): line.encode() for old, line in replacements.items()}
    lines = [new.get(line, line) for line in Path(path).read_bytes().split(b"\n")]
    with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), delete=False) as file:
        file.write(b"\n".join(lines))
        file.flush()
        os.fsync(file.fileno())
    shutil.copymode(path, file.name)
    os.replace(file.name, path)


def too_open(keys: list[str]) -> dict[str, int]:
    """The files that ssh or sshd would refuse, each with the mode that it should have."""
    names = ("", ".ssh", ".ssh/authorized_keys", ".ssh/config")
    forbidden = {Path.home() / name: 0o022 for name in names}
    forbidden.update({Path(key): 0o077 for key in keys})
    modes = {path: path.stat().st_mode & 0o7777 for path in forbidden if path.exists()}
    return {
        str(path): mode & ~forbidden[path] for path, mode in modes.items() if mode & forbidden[path]
    }


def set_modes(modes: dict[str, int]) -> None:
    for path, mode in modes.items():
        os.chmod(path, mode)


def _sources(settings: dict[str, str]) -> list[str]:
    if "bindaddress" in settings:
        return [settings["bindaddress"]]
    found, targets = set(), []
    with contextlib.suppress(OSError):
        targets = socket.getaddrinfo(settings["hostname"], settings["port"], type=socket.SOCK_DGRAM)
    for family, kind, _, _, target in targets:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)  # This looks up a route, and sends nothing.
            found.add(probe.getsockname()[0])
    return sorted(found)


def _choose_key(paths: list[str]) -> tuple[str | None, str | None]:
    """One of ssh's key paths: a key with no passphrase, or else a path with no key yet."""
    paths = sorted(paths, key=lambda path: _KEY_TYPES.index(_type_of(path)))
    paths = [path for path in paths if os.path.basename(path) not in ("id_dsa", "id_xmss")]
    for path in filter(os.path.isfile, paths):
        if public := public_key(path):
            return path, public
    free = [path for path in paths if not (os.path.lexists(path) or os.path.lexists(f"{path}.pub"))]
    return (free[0] if free else None), None


def _type_of(path: str) -> str:
    return next((kind for kind in _KEY_TYPES if path.endswith(kind)), _KEY_TYPES[0])


def _without_comment(key: str) -> str:
    return " ".join(key.split()[:2])


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, input="", capture_output=True, errors="replace", timeout=25)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 255, "", "no answer in 25 s")

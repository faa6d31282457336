"""The description of a cluster, and reading it from `cluster.toml` or an MPI hostfile."""

import dataclasses
import difflib
import os
import re
import sys
import tomllib
from ipaddress import IPv4Network
from typing import Any

from plait.cluster._hosts import validators

_MOST_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    slots: int = 1
    user: str | None = None  # If it differs from the other hosts'.


@dataclasses.dataclass(frozen=True)
class Cluster:
    hosts: tuple[Host, ...]
    user: str | None = None
    ssh_options: tuple[str, ...] = ()
    python: str = sys.executable
    network: IPv4Network | None = None
    shared: str | None = None
    require: tuple[str, ...] = ()
    mpi: str = "bundled"
    path: str = "cluster.toml"

    @property
    def names(self) -> list[str]:
        return [host.name for host in self.hosts]

    @property
    def size(self) -> int:
        return sum(host.slots for host in self.hosts)

    def user_on(self, name: str) -> str | None:
        return next((host.user for host in self.hosts if host.name == name), None) or self.user


def read_cluster(path: str | os.PathLike[str]) -> Cluster:
    """Read TOML if the name ends in `.toml`, and otherwise a hostfile.

    A mistake raises `ValueError`, with the file, the line and the key.
    """
    path = os.fspath(path)
    with open(path, "rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{path}: expected a cluster file of up to 1 MiB")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line}: expected text in UTF-8; save it again as that") from None
    read = _read_toml if path.lower().endswith(".toml") else _read_hostfile
    try:
        return Cluster(**read(text), path=path)
    except _LineError as error:
        raise ValueError(f"{path}:{error}") from None


class _LineError(Exception):
    def __init__(self, line: int, key: str, cause: object) -> None:
        super().__init__(f"{line}: {key}: {cause}")


def _read_toml(text: str) -> dict[str, Any]:
    lines = text.split("\n")
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise _LineError(1, "not TOML", "its brackets are nested too deeply") from None
    except ValueError as error:
        place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", str(error))
        line = int(place[1]) if place and place[1] else len(text.rstrip().split("\n"))
        start = re.match(r"\s*([\w-]+)\s*[=:]", lines[line - 1])
        cause = str(error).removesuffix(place[0] if place else "")
        raise _LineError(line, start[1] if start else "not TOML", cause) from None

    settings: dict[str, Any] = {}
    for key, value in sorted(table.items(), key=lambda item: item[0] != "version"):
        try:
            if key not in validators.READERS:
                raise ValueError(_unknown(key, list(validators.READERS)))
            settings[key] = validators.READERS[key](value)
        except ValueError as error:
            line = _line_of(lines, key)
            if isinstance(error, validators.ItemError):
                line = _line_of_item(lines, line, error)
            raise _LineError(line, key if key.isprintable() else repr(key), error) from None
    if "hosts" not in settings:
        raise _LineError(1, "hosts", 'missing; expected a line such as hosts = ["node1", "node2"]')
    settings.pop("version", None)
    slots = settings.pop("slots", 1)
    settings["hosts"] = tuple(Host(name, own or slots) for name, own in settings["hosts"].items())
    return settings


def _unknown(key: str, known: list[str]) -> str:
    close = difflib.get_close_matches(key.lower(), known, n=1)
    hint = f"did you mean {close[0]}?" if close else f"expected one of {', '.join(known)}"
    return f"unknown key; {hint}"


# tomllib does not report line numbers, so the next two functions search the text for them.
def _line_of(lines: list[str], key: str) -> int:
    start = re.compile(rf"""\s*\[*\s*["']?{re.escape(key)}["']?\s*[=.\]]""")
    return next((number for number, line in enumerate(lines, 1) if start.match(line)), 1)


def _line_of_item(lines: list[str], first: int, error: validators.ItemError) -> int:
    line = first
    for clue in error.clues:
        word = re.compile(rf"(?<![\w.-]){re.escape(clue)}(?![\w.-])")
        found = [
            number
            for number, text in enumerate(lines[line - 1 :], line)
            if word.search(text.partition("#")[0])
        ]
        line = found[0] if found else line
        if error.repeated and len(found) > 1:
            line = found[1]
    return line


def _read_hostfile(text: str) -> dict[str, Any]:
    """Open MPI's `[user@]host slots=N`, or MPICH's `host:N`. A repeated host adds up its slots."""
    slots: dict[str, int] = {}
    users: dict[str, str | None] = {}
    for number, line in enumerate(text.splitlines(), 1):
        words = re.sub(r" ?= ?", "=", " ".join(line.partition("#")[0].split())).split()
        if not words:
            continue
        key = "host"
        try:
            if "=" in words[0] or words[0].startswith("["):
                raise ValueError("this looks like TOML, but the file's name does not end in .toml")
            login, _, place = words[0].rpartition("@")
            name, colon, count = place.partition(":")
            name = validators.host_name(name)
            key = "user"
            user = validators.user(login) if login else None
            if users.setdefault(name, user) != user:
                raise ValueError(f"expected one user on all the lines of {name}, got {words[0]!r}")
            key = "slots"
            fields = {"slots": count} if colon else {}
            for word in words[1:]:
                field, _, value = word.replace("max-slots", "max_slots").partition("=")
                if field not in ("slots", "max_slots"):
                    raise ValueError(f"expected one host a line, then slots=N, got {word!r}")
                fields[field] = value
            count = fields.get("slots", fields.get("max_slots", "1"))
            more = validators.slots(int(count) if count.isdecimal() else count)
            slots[name] = validators.slots(slots.get(name, 0) + more)
            key = "host"
            validators.host_count(len(slots))
        except ValueError as error:
            raise _LineError(number, key, error) from None
    if not slots:
        raise _LineError(1, "host", "missing; expected one host a line")
    if len(set(users.values())) == 1:
        return {"hosts": tuple(Host(*item) for item in slots.items()), "user": user}
    return {"hosts": tuple(Host(name, slots[name], users[name]) for name in slots)}

"""Checks the value of each key of a cluster file."""

import posixpath
import re
import reprlib
from collections.abc import Callable
from ipaddress import IPv4Network

DEVICES = ("cuda", "cann")
FRAMEWORKS = ("torch", "tensorflow", "mindspore")
_MOST_HOSTS = 1024
_MOST_SLOTS = 4096
_KEY_CHECKING = {"stricthostkeychecking": "yes", "nohostauthenticationforlocalhost": "no"}


class ItemError(ValueError):
    """A mistake inside a list. Searching the file for each of `clues` in turn finds its line."""

    def __init__(self, cause: object, *clues: object, repeated: bool = False) -> None:
        super().__init__(cause)
        self.clues = [str(clue) for clue in clues]
        self.repeated = repeated


def host_name(value: object) -> str:
    return _matching(
        r"\w[\w.-]{0,252}", "a host's name or IPv4 address, of letters, digits, . _ and -", value
    )


def host_count(count: int) -> None:
    if not 1 <= count <= _MOST_HOSTS:
        raise ValueError(f"expected 1 to {_MOST_HOSTS:,} hosts, got {count:,}")


def user(value: object) -> str:
    return _matching(r"\w[\w.@-]{0,255}", "a user's name, of letters, digits, . _ @ and -", value)


def slots(value: object) -> int:
    if type(value) is not int or not 1 <= value <= _MOST_SLOTS:
        raise _expected(f"a number of slots from 1 to {_MOST_SLOTS:,}", value)
    return value


def _hosts(value: object) -> dict[str, int | None]:
    """Each host, with its number of slots if the file gives one."""
    if not isinstance(value, list):
        raise _expected('a list such as ["node1", {name = "node2", slots = 4}]', value)
    host_count(len(value))
    hosts: dict[str, int | None] = {}
    for item in value:
        entry = item if isinstance(item, dict) else {"name": item}
        name = entry.get("name")
        clues = [name]
        try:
            for key in sorted(entry.keys() - {"name", "slots"}):
                clues.append(key)
                hint = f"; put {key} above the first [[hosts]]" if key in READERS else ""
                raise ValueError(f"expected only name and slots for a host, got {key!r}{hint}")
            name = host_name(name)
            clues.append("slots")
            own = slots(entry["slots"]) if "slots" in entry else None
        except ValueError as error:
            raise ItemError(error, *clues) from None
        if name in hosts:
            raise ItemError(f"{name} is listed twice; give it more slots", name, repeated=True)
        hosts[name] = own
    return hosts


def _ssh_option(value: object) -> str:
    option = _matching(r"[A-Za-z]\w*[= ]+\S.*", 'an ssh_config line such as "Port=2222"', value)
    keyword, setting = re.split(r"[= ]+", option.lower(), maxsplit=1)
    if _KEY_CHECKING.get(keyword, setting) != setting:
        raise ValueError(
            f"host-key checking stays on, so {option!r} is refused; "
            "`plait cluster setup` exchanges the host keys"
        )
    return option


def _path(value: object) -> str:
    wanted = "an absolute path below /, the same on every host"
    path = posixpath.normpath("/" + _matching(r"/.{0,4000}", wanted, value).lstrip("/"))
    if path == "/":
        raise _expected(wanted, value)
    return path


def _network(value: object) -> IPv4Network:
    try:
        return IPv4Network(_matching(r".+/.+", "", value), strict=False)
    except ValueError:
        raise _expected('an IPv4 subnet such as "10.0.0.0/24"', value) from None


def _requirement(value: object) -> str:
    name = str(value).lower()
    return _one_of(*DEVICES, *FRAMEWORKS)("torch" if name == "pytorch" else name)


def _version(value: object) -> int:
    if type(value) is not int or value != 1:
        raise _expected("1, the only version that this plait reads", value)
    return value


def _one_of(*choices: str) -> Callable[[object], str]:
    return lambda value: _matching("|".join(choices), f"one of {', '.join(choices)}", value)


def _list_of(read: Callable[[object], str]) -> Callable[[object], tuple[str, ...]]:
    def read_list(value: object) -> tuple[str, ...]:
        if not isinstance(value, list):
            raise _expected("a list in square brackets", value)
        items = []
        for item in value:
            try:
                items.append(read(item))
            except ValueError as error:
                raise ItemError(error, item) from None
        return tuple(items)

    return read_list


def _matching(pattern: str, wanted: str, value: object) -> str:
    if not (isinstance(value, str) and value.isprintable() and re.fullmatch(pattern, value, re.A)):
        raise _expected(wanted, value)
    return value


def _expected(wanted: str, value: object) -> ValueError:
    return ValueError(f"expected {wanted}, got {reprlib.repr(value)}")


READERS: dict[str, Callable[[object], object]] = {
    "hosts": _hosts,
    "slots": slots,
    "user": user,
    "ssh_options": _list_of(_ssh_option),
    "python": _path,
    "network": _network,
    "shared": _path,
    "require": _list_of(_requirement),
    "mpi": _one_of("bundled", "system"),
    "version": _version,
}

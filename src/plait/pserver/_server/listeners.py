"""Turning names of interfaces and numbers of ports into sockets that listen."""

import contextlib
import fcntl
import socket
import struct
import sys
from collections.abc import Iterable, Sequence

from plait._base import describe, whole_number

LOOPBACK = "127.0.0.1"
_MAX_PORTS = 256
_SIOCGIFADDR = 0x8915 if sys.platform == "linux" else 0xC0206921


def hosts_of(nics: str | Iterable[str], has_key: bool) -> list[str]:
    """The IPv4 address of each interface."""
    names = [name.strip() for name in nics.split(",")] if isinstance(nics, str) else list(nics)
    known = [name for _, name in socket.if_nameindex()]
    hosts = []
    for name in names or [""]:
        if name in ("lo", "lo0"):
            hosts.append(LOOPBACK)
        elif name not in known:
            raise ValueError(
                f"[start] expected an interface among {', '.join(known)}, got {describe(name)}"
            )
        elif not has_key:
            raise ValueError(
                f"[start] expected key= for the interface {name}, which other hosts can reach; "
                "`plait pserver keygen` makes one"
            )
        else:
            hosts.append(_address_of(name))
    return list(dict.fromkeys(hosts))


def ports_of(port: int, count: int) -> list[int]:
    port = whole_number("start", "a port", port, 0)
    count = whole_number("start", "ports_num", count, 1)
    if count > _MAX_PORTS or port + count > 65536:
        raise ValueError(
            f"[start] expected up to {_MAX_PORTS} ports below 65536, got {count} from {port}"
        )
    return [port and port + index for index in range(count)]


def listen(hosts: Sequence[str], port: int, cleanup: contextlib.ExitStack) -> list[socket.socket]:
    """A socket on each host, all on one port. If that is 0, the kernel picks it."""
    listeners = []
    for host in hosts:
        try:
            listener = socket.create_server((host, port), backlog=1024)
        except OSError as error:
            reason = (error.strerror or "").partition(" (")[0]
            raise OSError(
                error.errno,
                f"[start] cannot listen on {host}:{port}: {reason}; port=0 takes a free one",
            ) from None
        listeners.append(cleanup.enter_context(listener))
        port = listener.getsockname()[1]
    return listeners


def _address_of(name: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
        except OSError:
            raise ValueError(f"[start] expected an IPv4 address on {name}, got none") from None
    return socket.inet_ntoa(answer[20:24])

"""What the kernel knows of the other end of a TCP connection."""

import contextlib
import os
import socket
import struct
import subprocess
import sys

from plait.pserver._errors import ServerError
from plait.pserver._server.listeners import LOOPBACK

# From linux/netlink.h, linux/sock_diag.h, linux/inet_diag.h and linux/tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")
_OWNER = struct.Struct("=80xII")  # `idiag_uid` and `idiag_inode`, after the header.
_INFO = struct.Struct("=B51xII")  # `tcpi_state`, `tcpi_last_data_recv` and `tcpi_last_ack_recv`.
_ESTABLISHED = 1
NEVER = 1e9  # In seconds. JSON has no infinity.


def is_own_user(connection: socket.socket) -> bool:
    """Whether the other end of a connection over loopback belongs to this process's user."""
    (host, port), (own_host, own_port) = connection.getpeername(), connection.getsockname()
    if sys.platform != "linux":
        command = ["lsof", "-nP", "-Fn", "-a", f"-u{os.geteuid()}", f"-iTCP@{host}:{port}"]
        listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return f"n{host}:{port}->{own_host}:{own_port}" in listed.splitlines()
    request = struct.pack("=BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ANY)
    request += struct.pack("!HH16s16s", port, own_port, *map(socket.inet_aton, (host, own_host)))
    request += struct.pack("=III", 0, _ANY, _ANY)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        reply = kernel.recv(4096)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return False
    user, inode = _OWNER.unpack_from(reply)
    return bool(inode and user == os.geteuid())  # A closed socket has no inode, and seems root's.


def check_users_are_known() -> None:
    """Some sandboxes hide who owns a socket. A server with no key could then serve nobody."""
    with (
        socket.create_server((LOOPBACK, 0)) as own,
        socket.create_connection(own.getsockname()),
        own.accept()[0] as connection,
        contextlib.suppress(OSError),
    ):
        if is_own_user(connection):
            return
    raise ServerError("expected key=, since this system does not say which user is connecting")


def probe_often(connection: socket.socket) -> None:
    """Have the other host answer once a second, even while its process is idle."""
    if sys.platform == "linux":
        for option, value in (socket.TCP_KEEPIDLE, 1), (socket.TCP_KEEPINTVL, 1):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 20)


def silent_for(connection: socket.socket) -> float:
    """The seconds since the other host was last heard, on a connection that it keeps open."""
    if sys.platform != "linux":
        return NEVER
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO.size)
    state, *milliseconds = _INFO.unpack(info)
    return min(milliseconds) / 1000 if state == _ESTABLISHED else NEVER

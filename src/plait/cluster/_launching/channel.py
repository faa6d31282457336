"""Carries lines of JSON between a supervisor and the launcher, or a supervisor and its rank."""

import contextlib
import json
import socket
import sys
import threading
from typing import Any

Message = dict[str, Any]

JOB_VARIABLE = "PLAIT_JOB"  # The launcher's address and port, and the job's token.
TIMEOUT_SECONDS = 10
_LONGEST_MESSAGE = 1 << 24


class Channel:
    """TCP keepalive detects a lost host, so a busy or stopped process is not mistaken for one."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._unread = connection, b""
        self._sending = threading.RLock()
        connection.settimeout(TIMEOUT_SECONDS)
        if connection.family == socket.AF_UNIX:
            return
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in [
                (socket.TCP_KEEPIDLE, 2),
                (socket.TCP_KEEPINTVL, 1),
                (socket.TCP_USER_TIMEOUT, TIMEOUT_SECONDS * 1000),
            ]:
                connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, **message: Any) -> None:
        # The next `receive` reports a broken connection.
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message]:
        """The complete messages that have arrived. Call it when the channel is readable.

        Raises `EOFError` if the other process has gone, and `OSError` if its host is silent.
        """
        try:
            data = self._socket.recv(1 << 16)
        except ConnectionResetError:
            data = b""
        if not data or len(self._unread) > _LONGEST_MESSAGE:
            raise EOFError
        *lines, self._unread = (self._unread + data).split(b"\n")
        try:
            return [dict(json.loads(line)) for line in lines]
        except (ValueError, TypeError, RecursionError):
            raise EOFError from None

    def close(self) -> None:
        with self._sending:
            self._socket.close()

"""Carries lines of JSON between a supervisor and the launcher, or a supervisor and its rank."""

import contextlib
import json
import socket
import ssl
import sys
import threading
from typing import Any

Message = dict[str, Any]

TIMEOUT_SECONDS = 10
_LONGEST_MESSAGE = 1 << 24


class Channel:
    """TCP keepalive detects a lost host, so a busy or stopped process is not mistaken for one.

    TLS runs on buffers in memory. An `ssl.SSLSocket` would hide data from `select`, and let a
    stranger's slow handshake hold up the launcher.
    """

    def __init__(self, connection: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        self._socket, self._unread = connection, b""
        self._lock = threading.RLock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = tls and tls.wrap_bio(
            self._incoming, self._outgoing, tls.protocol == ssl.PROTOCOL_TLS_SERVER
        )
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

    def shake_hands(self) -> None:
        """A client calls this before it sends. It raises as `receive` does."""
        self._decrypt(b"")
        while self._tls and not self._tls.version():
            self.receive()

    def send(self, **message: Any) -> None:
        data = json.dumps(message).encode() + b"\n"
        # The next `receive` reports a broken connection.
        with self._lock, contextlib.suppress(OSError):
            if self._tls:
                self._tls.write(data)
                data = self._outgoing.read()
            self._socket.sendall(data)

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
        *lines, self._unread = (self._unread + self._decrypt(data)).split(b"\n")
        try:
            return [dict(json.loads(line)) for line in lines]
        except (ValueError, TypeError, RecursionError):
            raise EOFError from None

    def close(self) -> None:
        with self._lock:
            self._socket.close()

    def _decrypt(self, data: bytes) -> bytes:
        """What `data` completes. While the handshake lasts, this also answers it."""
        if not self._tls:
            return data
        pieces = []
        with self._lock:
            self._incoming.write(data)
            try:
                while piece := self._tls.read(1 << 16):
                    pieces.append(piece)
            except ssl.SSLWantReadError:
                if self._outgoing.pending:
                    self._socket.sendall(self._outgoing.read())
            except ssl.SSLError:
                raise EOFError from None
        return b"".join(pieces)

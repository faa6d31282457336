"""A server's side of one connection: the handshake, then a reply to each request."""

import contextlib
import socket
import ssl
import time
from collections.abc import Sequence

import numpy as np

from plait._base import Array
from plait.pserver import _shared, _wire
from plait.pserver._errors import REPORTABLE, ProtocolError, to_reply
from plait.pserver._server import sockets
from plait.pserver._server.replicas.member import Replica
from plait.pserver._server.session import TIMEOUT_BEFORE_JOINING, Session

_TLS_HANDSHAKE = b"\x16"
_LINGER = 1.0  # Seconds for which a refused client's bytes are still read.


def serve(
    connection: socket.socket, replica: Replica, tls: ssl.SSLContext | None, can_share: bool
) -> None:
    with contextlib.suppress(OSError, MemoryError), connection:
        _wire.tune(connection)
        connection.settimeout(TIMEOUT_BEFORE_JOINING)
        if tls is None:
            is_welcome = sockets.is_own_user(connection)
            reason = "the user who started this server, as it has no key"
        else:
            is_welcome = connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE
            reason = "key=, which this server needs"
        if is_welcome:
            secured = connection if tls is None else tls.wrap_socket(connection, server_side=True)
            _Connection(secured, replica, can_share).run()
            return
        with contextlib.closing(_wire.Channel(connection)) as channel:
            _refuse(channel, PermissionError(f"[connect] expected {reason}"))


class _Connection:
    def __init__(self, connection: socket.socket, replica: Replica, can_share: bool) -> None:
        self._channel, self._shard = _wire.Channel(connection), replica.shard
        self._session = Session(replica, self._channel)
        # A trainer has at most one push that waits to be applied, so two buffers are enough.
        self._inbox = self._spare = np.empty(0, np.uint8)
        self._can_share = can_share
        self._shared: _shared.SharedMemory | None = None

    def run(self) -> None:
        with contextlib.closing(self._channel):
            try:
                try:
                    while self._request_arrives():
                        self._answer()
                finally:
                    self._session.end()
            except (ProtocolError, MemoryError) as error:
                _refuse(self._channel, error)

    def _request_arrives(self) -> bool:
        """A client may be silent for as long as it likes between frames, but not inside one."""
        channel, session = self._channel, self._session
        if session.joined and channel.frame_comes_soon():
            return channel.wait()
        channel.socket.settimeout(None if session.joined else session.timeout)
        arrives = channel.wait()
        channel.socket.settimeout(session.timeout)
        return arrives

    def _answer(self) -> None:
        channel, session = self._channel, self._session
        limit = self._shard.settings.max_frame if session.joined else 0
        message, size = _wire.read_message(channel, limit)
        shared = self._shared if "shared" in message and not size else None
        payload = self._receive(size) if shared is None else self._in_memory(shared, message)
        session.outbox = None if shared is None else shared.outbox
        arrays: Sequence[Array] = ()
        try:
            if message.get("op") == "share" and session.joined:
                reply = self._share(message)
            else:
                reply, arrays = session.answer(message, _wire.Payload(payload))
        except REPORTABLE as error:
            reply = to_reply(error)
        session.add_progress(reply)
        try:
            sent = self._send(reply, arrays, shared)
        finally:
            if session.update_due:
                session.after_reply()
        self._shard.count_traffic(_wire.HEADER.size + len(payload), sent, shared is not None)

    def _receive(self, size: int) -> Array:
        if size > len(self._inbox):
            self._inbox = np.empty(size, np.uint8)
        payload = self._inbox[:size]
        if size:
            _wire.read_arrays(self._channel, [payload])
        return payload

    def _in_memory(self, shared: _shared.SharedMemory, message: _wire.Message) -> Array:
        size = _wire.field(message, "shared", int)
        if not 0 <= size <= min(len(shared.inbox), self._shard.settings.max_frame):
            raise ProtocolError(f"[pserver] expected arrays within the limit, got {size:,} bytes")
        return shared.inbox[:size]

    def _send(
        self, reply: _wire.Message, arrays: Sequence[Array], shared: _shared.SharedMemory | None
    ) -> int:
        kept, self._session.keeps_payload = self._session.keeps_payload, False
        if shared is None:
            if kept:
                self._inbox, self._spare = self._spare, self._inbox
            return _wire.write_frame(self._channel.send, reply, arrays)
        if kept:
            shared.swap()
            reply["kept"] = True
        size = reply["shared"] = _shared.pack(shared.outbox, arrays)
        return _wire.write_frame(self._channel.send, reply) + size

    def _share(self, message: _wire.Message) -> _wire.Message:
        """Replace the shared memory. A client that could not open it gives no sizes."""
        if not self._can_share or "request_bytes" not in message:
            self._shared = None
            return {}
        sizes = [_wire.field(message, name, int) for name in ("request_bytes", "reply_bytes")]
        if min(sizes) < 0 or max(sizes) > self._shard.settings.max_frame:
            raise ValueError(f"[pserver] expected to share at most max_frame bytes, got {sizes}")
        try:
            self._shared, offer = _shared.SharedMemory.create(*sizes)
        except OSError as error:
            raise MemoryError(str(error)) from None
        return {"offer": offer}


def _refuse(channel: _wire.Channel, error: Exception) -> None:
    _wire.write_frame(channel.send, to_reply(error))
    # Closing with bytes unread would reset the connection, and could take the reply with it.
    channel.socket.shutdown(socket.SHUT_WR)
    channel.socket.settimeout(_LINGER)
    deadline = time.monotonic() + _LINGER
    while channel.socket.recv(1 << 16) and time.monotonic() < deadline:
        pass

"""A server's side of one connection: the handshake, then a reply to each request."""

import contextlib
import socket
import ssl
import time

import numpy as np

from plait.pserver import _wire
from plait.pserver._errors import REPORTABLE, ProtocolError, to_reply
from plait.pserver._server.session import TIMEOUT_BEFORE_JOINING, Session
from plait.pserver._server.shard import Shard

_TLS_HANDSHAKE = b"\x16"
_LINGER = 1.0  # Seconds for which a refused client's bytes are still read.


def serve(connection: socket.socket, shard: Shard, tls: ssl.SSLContext | None) -> None:
    with contextlib.suppress(OSError, MemoryError), connection:
        _wire.tune(connection)
        connection.settimeout(TIMEOUT_BEFORE_JOINING)
        if tls is None or connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
            secured = connection if tls is None else tls.wrap_socket(connection, server_side=True)
            _Connection(secured, shard).run()
            return
        with contextlib.closing(_wire.Channel(connection)) as channel:
            _refuse(channel, PermissionError("[connect] expected key=, which this server needs"))


class _Connection:
    def __init__(self, connection: socket.socket, shard: Shard) -> None:
        self._channel, self._shard = _wire.Channel(connection), shard
        self._session = Session(shard, self._client_gone)
        # A trainer has at most one push that waits to be applied, so two buffers are enough.
        self._inbox = self._spare = np.empty(0, np.uint8)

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
            return bool(channel.reader.peek(1))
        channel.socket.settimeout(None if session.joined else session.timeout)
        arrives = bool(channel.reader.peek(1))
        channel.socket.settimeout(session.timeout)
        return arrives

    def _answer(self) -> None:
        channel, session = self._channel, self._session
        limit = self._shard.settings.max_frame if session.joined else 0
        message, size = _wire.read_message(channel.reader, limit)
        if size > len(self._inbox):
            self._inbox = np.empty(size, np.uint8)
        payload = self._inbox[:size]
        _wire.read_arrays(channel.reader, [payload])
        try:
            reply, arrays = session.answer(message, _wire.Payload(payload))
        except REPORTABLE as error:
            reply, arrays = to_reply(error), ()
        if session.keeps_payload:
            self._inbox, self._spare, session.keeps_payload = self._spare, self._inbox, False
        sent = _wire.write_frame(channel.writer, reply | session.progress(), arrays)
        self._shard.count_traffic(_wire.HEADER.size + size, sent)

    def _client_gone(self) -> bool:
        """A client that waits for its reply sends nothing, so anything to read is the end."""
        return self._channel.readable()


def _refuse(channel: _wire.Channel, error: Exception) -> None:
    _wire.write_frame(channel.writer, to_reply(error))
    # Closing with bytes unread would reset the connection, and could take the reply with it.
    channel.socket.shutdown(socket.SHUT_WR)
    channel.socket.settimeout(_LINGER)
    deadline = time.monotonic() + _LINGER
    while channel.socket.recv(1 << 16) and time.monotonic() < deadline:
        pass

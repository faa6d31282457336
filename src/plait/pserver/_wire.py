"""Frames: a fixed header, a JSON message, and the raw bytes of arrays.

The header is the magic, the version, and the lengths of the message and of the payload. Each array
is little-endian, and padded to a multiple of eight bytes. The message says what the arrays are.
If it has the field `shared`, then that many bytes of payload lie in shared memory instead.
"""

import contextlib
import functools
import json
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from plait._base import Array, describe
from plait.pserver._errors import CutOffError, ProtocolError

MAGIC = b"PLPS"
VERSION = 4
HEADER = struct.Struct("<4sIIQ")
MAX_MESSAGE_BYTES = 4 << 20
BUFFER_BYTES = 1 << 14  # A frame up to this size is one system call each way.
_SEND_BYTES = 1 << 22  # With TLS, one call's time-out covers all that it was given.
WHOLE = -1  # In place of a number of rows: all of a dense table's block, with no ids.

# What a change does to a table: it is a gradient's learning rate, or one of these three words.
Action: TypeAlias = float | str
ASSIGN, DELETE, DROP = "assign", "delete", "drop"

Message: TypeAlias = dict[str, Any]
Reply: TypeAlias = tuple[Message, Sequence[Array]]
_T = TypeVar("_T")

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode

# Waking a thread costs as much as a small round, so a channel polls this long before it sleeps.
_POLL_SECONDS = 0.001

# A peer whose host has vanished is given up after about 20 seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}


class Readable(Protocol):
    """Each method gives fewer bytes than were asked for only at the end of the stream."""

    def read(self, size: int, /) -> bytes: ...

    def readinto(self, target: memoryview, /) -> int: ...


class Picked:
    """Some rows of a matrix, which are copied only once: to or from a frame's own memory."""

    __slots__ = ("_matrix", "_places", "dtype", "nbytes", "shape")

    def __init__(self, matrix: Array, places: Array) -> None:
        self._matrix, self._places, self.dtype = matrix, places, matrix.dtype
        self.shape = len(places), matrix.shape[1]
        self.nbytes = len(places) * matrix.shape[1] * matrix.itemsize

    def copy(self, out: Array | None = None) -> Array:
        return self._matrix.take(self._places, 0, out, "clip")  # The default mode copies twice.

    def fill(self, rows: Array) -> None:
        whole_row = f"V{rows.shape[1] * rows.itemsize}"  # It is quicker than a float at a time.
        self._matrix.view(whole_row).put(self._places, rows.view(whole_row))


Carried: TypeAlias = Array | Picked


def payload_size(arrays: Sequence[Carried]) -> int:
    size = 0
    for array in arrays:
        size += (array.nbytes + 7) & ~7
    return size


def write_frame(
    send: Callable[[Any], object], message: Message, arrays: Sequence[Carried] = ()
) -> int:
    """Send a frame, and return its length."""
    text, size = _encode(message).encode(), payload_size(arrays) if arrays else 0
    small: list[Any] = [HEADER.pack(MAGIC, VERSION, len(text), size), text]
    for array in arrays:
        if isinstance(array, Picked):
            array = array.copy()
        if array.nbytes < BUFFER_BYTES:
            small.append(array)
        else:
            send(b"".join(small))
            send(array.data.cast("B"))
            small = []
        if array.nbytes & 7:
            small.append(bytes(-array.nbytes & 7))
    if small:
        send(b"".join(small))
    return HEADER.size + len(text) + size


def read_message(stream: Readable, limit: int) -> tuple[Message, int]:
    """A frame's message, and the size of its payload, which the caller reads next."""
    header = stream.read(HEADER.size)
    if not MAGIC.startswith(header[:4]):
        raise ProtocolError(f"[pserver] expected a frame of plait's protocol, got {header!r}")
    if len(header) != HEADER.size:
        raise _cut_off("header", HEADER.size, len(header))
    _, version, length, size = HEADER.unpack(header)
    if version != VERSION:
        raise ProtocolError(
            f"[pserver] expected protocol version {VERSION}, got {version}; "
            "install the same plait on both sides"
        )
    if length > MAX_MESSAGE_BYTES or size > limit:
        raise ProtocolError(
            f"[pserver] expected a frame within the limit of {MAX_MESSAGE_BYTES:,} bytes of "
            f"message and {limit:,} of arrays, got {length:,} and {size:,}"
        )
    text = stream.read(length)
    if len(text) != length:
        raise _cut_off("message", length, len(text))
    try:
        message, end = _decode(text.decode("ascii"))
    except (ValueError, RecursionError):
        message, end = None, 0
    if type(message) is not dict or end != length:
        raise ProtocolError(f"[pserver] expected a JSON object in the frame, got {text[:40]!r}")
    return message, size


def read_arrays(stream: Readable, arrays: Sequence[Carried]) -> None:
    for array in arrays:
        if isinstance(array, Picked):
            read_arrays(stream, [rows := np.empty(array.shape, array.dtype)])
            array.fill(rows)
            continue
        size = array.nbytes
        if size and (got := stream.readinto(array.data.cast("B"))) != size:
            raise _cut_off("payload", size, got)
        if (padding := -size & 7) and (got := len(stream.read(padding))) != padding:
            raise _cut_off("payload", padding, got)


def _cut_off(part: str, expected: int, got: int) -> CutOffError:
    return CutOffError(
        f"[pserver] expected {expected:,} bytes of {part}, but the frame was cut off at {got:,}"
    )


def field(message: Message, name: str, kind: type[_T]) -> _T:
    value = message.get(name)
    if type(value) is not kind:
        raise ProtocolError(f"[pserver] expected {name} as {kind.__name__}, got {describe(value)}")
    return value


class Payload:
    """Hands out a frame's arrays in order, as views of the bytes received."""

    def __init__(self, data: Array) -> None:
        self._data, self._at = data, 0

    def ids(self, count: int) -> Array:
        return self._take((count,), np.int64, 8 * count)

    def floats(self, rows: int, width: int) -> Array:
        return self._take((rows, width), np.float32, 4 * rows * width)

    def finish(self) -> None:
        if self._at != len(self._data):
            raise self._size_error(self._at)

    def _take(self, shape: tuple[int, ...], dtype: type, size: int) -> Array:
        start = self._at
        if not 0 <= size <= len(self._data) - start:
            raise self._size_error(start + size)
        self._at += (size + 7) & ~7
        return np.ndarray(shape, dtype, self._data, start)

    def _size_error(self, expected: int) -> ProtocolError:
        return ProtocolError(
            f"[pserver] expected {expected:,} bytes of arrays, got {len(self._data):,}"
        )


class Channel:
    """A connected socket, with a buffer that is cheaper than that of `socket.makefile`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._unread = connection, b""
        self._send: Callable[[Any], int] = connection.send
        self._recv: Callable[[int], bytes] = connection.recv
        self._recv_into: Callable[[memoryview], int] = connection.recv_into
        # With a time-out, each of the socket's own calls is two system calls, since it polls first.
        self._is_plain = type(connection) is socket.socket
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._pause = 1  # In frames. It doubles each time that polling finds nothing.
        self._frames_to_skip = 0

    def go_on_waiting(self, check: Callable[[float], None]) -> None:
        """When the socket times out, try again, unless `check` of the seconds so far raises."""

        def patiently(transfer: Callable[[Any], _T], argument: object) -> _T:
            start = time.monotonic()
            while True:
                try:
                    return transfer(argument)
                except TimeoutError as error:
                    if error.errno is not None:  # The kernel has given the connection up.
                        raise
                check(time.monotonic() - start)

        self._send = functools.partial(patiently, self.socket.send)
        self._recv = functools.partial(patiently, self.socket.recv)
        self._recv_into = functools.partial(patiently, self.socket.recv_into)

    def send(self, data: bytes | memoryview) -> None:
        """Unlike `sendall`, it times out only if the other side stops reading."""
        try:
            count = os.write(self.socket.fileno(), data) if self._is_plain else 0
        except BlockingIOError:
            count = 0
        while count < len(data):
            data = memoryview(data)[count:]
            count = self._send(data[:_SEND_BYTES])

    def wait(self) -> bool:
        """Wait until there is something to read. Gives False if the stream has ended."""
        self._unread = self._unread or self._recv(BUFFER_BYTES)
        return bool(self._unread)

    def read(self, size: int) -> bytes:
        data = self._unread
        while len(data) < size and (more := self._recv(max(size, BUFFER_BYTES))):
            data += more
        self._unread = data[size:]
        return data[:size]

    def readinto(self, target: memoryview) -> int:
        size, data = len(target), self._unread
        got = min(size, len(data))
        target[:got], self._unread = data[:got], data[got:]
        while got < size and (count := self._recv_into(target[got:])):
            got += count
        return got

    def readable(self) -> bool:
        return bool(self._poller.poll(0))

    def frame_comes_soon(self) -> bool:
        """Poll for a moment, unless frames have lately taken longer than that."""
        if self._unread:
            return True
        if self._frames_to_skip:
            self._frames_to_skip -= 1
            return False
        deadline = time.perf_counter() + _POLL_SECONDS
        while time.perf_counter() < deadline:
            if self._poller.poll(0):
                self._pause = 1
                if self._is_plain:
                    self._unread = os.read(self.socket.fileno(), BUFFER_BYTES)
                return True
            os.sched_yield()
        self._frames_to_skip = self._pause = min(2 * self._pause, 256)
        return False

    def interrupt(self) -> None:
        """Make every read and write fail, on any thread."""
        with contextlib.suppress(OSError):
            # Not `SSLSocket.shutdown`, after which the socket would send in the clear.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        with contextlib.suppress(OSError):
            self.socket.close()


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

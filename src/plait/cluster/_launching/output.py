"""Writes the ranks' output as it arrives, with each rank's number in front of its lines.

A supervisor sends the next piece of a stream only once the last one is written. So memory is
bounded, and a reader that stalls holds the ranks back, as it would a single process.
"""

import collections
import dataclasses
import os
import re
import threading
import time
from collections.abc import Callable

# An unfinished line keeps other ranks' output waiting for this long. It earns that time again with
# each `_RENEWAL_BYTES`, so a long line stays whole, but a slow row of dots holds up nobody.
_HOLD_SECONDS = 1.0
_RENEWAL_BYTES = 4096
# After a carriage return, a progress bar draws over the label too.
_LINE_START = re.compile(rb"(?<=\n)(?=.)|(?<=\r)(?=[^\r\n])", re.DOTALL)


@dataclasses.dataclass(eq=False)
class _Stream:
    """One rank's standard output or standard error."""

    descriptor: int
    label: bytes
    acknowledge: Callable[[], None]
    pieces: collections.deque[bytes] = dataclasses.field(default_factory=collections.deque)
    last_byte: bytes = b"\n"
    redraws: bool = False  # Its unfinished line has a carriage return, as a progress bar does.
    hold_until: float = 0
    bytes_held: int = 0


class Output:
    """It writes on a thread, so that a slow reader delays no signal or report of a failure."""

    def __init__(self, descriptors: tuple[int, int], on_broken_pipe: Callable[[], None]) -> None:
        self._descriptors, self._on_broken_pipe = descriptors, on_broken_pipe
        shared = os.path.sameopenfile(*descriptors)  # A terminal, or `2>&1`.
        self._file_of = {number: descriptors[0] if shared else number for number in descriptors}
        self._streams: dict[tuple[bytes, int], _Stream] = {}
        self._waiting: dict[_Stream, None] = {}  # In the order of their turns.
        self._unfinished: dict[int, _Stream] = {}  # Whose line each file is in the middle of.
        self._changed = threading.Condition()
        self._closed = False
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()

    def add(self, rank: int, stream: int, data: bytes, acknowledge: Callable[[], None]) -> None:
        """Queue a piece of stream 0 (output) or 1 (errors). An empty piece ends the stream."""
        self._queue(_Stream(self._descriptors[stream], b"[%d] " % rank, acknowledge), stream, data)

    def say(self, line: str) -> None:
        """Queue a line of the launcher's own."""
        own = _Stream(self._descriptors[1], b"plait run: ", lambda: None)
        self._queue(own, 1, f"{line}\n".encode())

    def _queue(self, if_new: _Stream, stream: int, data: bytes) -> None:
        with self._changed:
            source = self._streams.setdefault((if_new.label, stream), if_new)
            source.pieces.append(data)
            self._waiting[source] = None
            self._changed.notify()

    def close(self, give_up: Callable[[], bool]) -> None:
        """End every stream, and wait until all is written or `give_up()`."""
        with self._changed:
            for stream in self._streams.values():
                stream.pieces.append(b"")
                self._waiting[stream] = None
            self._closed = True
            self._changed.notify()
        while self._writer.is_alive() and not give_up():
            self._writer.join(0.05)

    def _write_all(self) -> None:
        while turn := self._next_turn():
            stream, piece, is_whole = turn
            self._write(stream.descriptor, self._labelled(stream, piece))
            if stream.bytes_held >= _RENEWAL_BYTES:
                stream.hold_until, stream.bytes_held = time.monotonic() + _HOLD_SECONDS, 0
            if is_whole:
                stream.acknowledge()

    def _next_turn(self) -> tuple[_Stream, bytes, bool] | None:
        """A stream, what to write of it, and whether that completes one of its pieces."""
        with self._changed:
            while not (stream := next(filter(self._may_write, self._waiting), None)):
                if self._closed and not self._waiting:
                    return None
                self._changed.wait(0.05 if self._waiting else None)
            del self._waiting[stream]
            piece = stream.pieces.popleft()
            lines, newline, rest = piece.rpartition(b"\n")
            if divided := bool(newline and rest):  # The others get a turn between its lines.
                stream.pieces.appendleft(rest)
            if stream.pieces:
                self._waiting[stream] = None
            return stream, lines + newline if divided else piece, not divided

    def _may_write(self, stream: _Stream) -> bool:
        holder = self._unfinished.get(self._file_of[stream.descriptor], stream)
        return (
            holder is stream
            or holder.redraws
            or (time.monotonic() > holder.hold_until and not holder.pieces)
        )

    def _labelled(self, stream: _Stream, piece: bytes) -> bytes:
        file = self._file_of[stream.descriptor]
        holder = self._unfinished.get(file)
        if not piece:  # The stream has ended, and so does its line.
            if holder is not stream:
                return b""
            piece = b"\n"
        if holder is stream:
            text = _LINE_START.sub(stream.label, stream.last_byte + piece)[1:]
        elif holder and holder.redraws and re.match(rb"\r[^\n]", piece):  # Bars share a line.
            text = _LINE_START.sub(stream.label, piece)
        else:
            text = (b"\n" if holder else b"") + _LINE_START.sub(stream.label, b"\n" + piece)[1:]
        if stream.last_byte == b"\n":
            stream.redraws, stream.bytes_held = False, _RENEWAL_BYTES
        stream.redraws |= b"\r" in piece
        stream.bytes_held += len(piece)
        stream.last_byte = piece[-1:]
        self._unfinished[file] = stream
        if stream.last_byte == b"\n":
            del self._unfinished[file]
        return text

    def _write(self, descriptor: int, text: bytes) -> None:
        try:
            while text:
                text = text[os.write(descriptor, text) :]
        except OSError:  # As in `plait run ... | head`.
            self._on_broken_pipe()
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)

"""Reads a rank's standard output and standard error, and sends them to the launcher."""

import base64
import os
from typing import IO

from plait.cluster._launching.channel import Channel

# Small enough for the launcher's socket to hold a piece of each stream while it is suspended.
_PIECE_BYTES = 1 << 14
_EXTRA_PIECES = 128


class Relay:
    """One stream. It reads only when the launcher has room, so a full pipe holds the rank back."""

    def __init__(self, stream: int, pipe: IO[bytes], launcher: Channel) -> None:
        self._stream, self._pipe, self._launcher = stream, pipe, launcher
        self._credit = 1  # How many more pieces it may send.
        os.set_blocking(pipe.fileno(), False)

    def fileno(self) -> int:
        return self._pipe.fileno()

    @property
    def may_send(self) -> bool:
        return self._credit > 0 and not self._pipe.closed

    def acknowledge(self) -> None:
        self._credit += 1

    def allow_last_words(self) -> None:
        """Let a rank that is being stopped print and go on to save, even if nobody is reading."""
        self._credit = max(self._credit, 0) + _EXTRA_PIECES

    def send(self) -> None:
        """Send what the pipe has, as far as the credit goes."""
        while self.may_send:
            try:
                data = os.read(self.fileno(), _PIECE_BYTES)
            except BlockingIOError:
                return
            self._credit -= 1
            self._launcher.send(
                event="output", stream=self._stream, data=base64.b64encode(data).decode()
            )
            if not data:
                self._pipe.close()

    def close(self) -> None:
        self.allow_last_words()
        self.send()
        self._pipe.close()

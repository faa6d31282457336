"""Shared memory, which carries a connection's arrays when both of its ends are on one host.

The messages still go over the socket, and they say when each side may touch the memory. The server
makes it as a Linux `memfd`. That has no path, so it vanishes with the last process that maps it.
The client opens it through `/proc`, which the kernel allows only to the server's own user.
"""

import fcntl
import mmap
import os
import secrets
import weakref
from collections.abc import Sequence
from typing import Self

import numpy as np

from plait._base import Array
from plait.pserver._wire import Carried, Message, Picked

AVAILABLE = hasattr(os, "memfd_create")


class SharedMemory:
    """Room for two requests and a reply.

    Attributes:
        inbox: Where the next request goes. If the server keeps its arrays, for a push that has yet
            to be applied, both sides call `swap`.
        outbox: Where each reply goes.
    """

    def __init__(self, descriptor: int, request_bytes: int, reply_bytes: int) -> None:
        data = np.frombuffer(mmap.mmap(descriptor, 2 * request_bytes + reply_bytes), np.uint8)
        self.inbox, self._spare, self.outbox = np.split(data, [request_bytes, 2 * request_bytes])

    @classmethod
    def create(cls, request_bytes: int, reply_bytes: int) -> tuple[Self, Message]:
        """New memory of at least these sizes, and the offer with which a client can `attach`."""
        # The quarter to spare saves making it anew for each slightly larger batch.
        sizes = [
            (n + n // 4 + mmap.PAGESIZE) & -mmap.PAGESIZE for n in (request_bytes, reply_bytes)
        ]
        name, total = secrets.token_hex(16), 2 * sizes[0] + sizes[1]
        descriptor = os.memfd_create(f"plait-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, total)
            memory = cls(descriptor, *sizes)
            # Touching a page that is missing, or that a client cut off, would kill the server.
            os.posix_fallocate(descriptor, 0, total)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        except BaseException:
            os.close(descriptor)
            raise
        weakref.finalize(memory, os.close, descriptor)
        return memory, {"pid": os.getpid(), "descriptor": descriptor, "name": name, "sizes": sizes}

    @classmethod
    def attach(cls, offer: Message) -> Self:
        """Raises `OSError` if the server is another user's, or is in another container."""
        path = f"/proc/{offer['pid']:d}/fd/{offer['descriptor']:d}"
        # In another container the same numbers may name any file, which must not be opened.
        if os.readlink(path) != f"/memfd:plait-{offer['name']} (deleted)":
            raise FileNotFoundError(path)
        with open(path, "r+b", buffering=0) as file:
            return cls(file.fileno(), *offer["sizes"])

    def swap(self) -> None:
        self.inbox, self._spare = self._spare, self.inbox


def pack(region: Array, arrays: Sequence[Carried]) -> int:
    """Lay the arrays out as in a frame's payload, and give its size."""
    at = 0
    for array in arrays:
        place: Array = np.ndarray(array.shape, array.dtype, region, at)
        if isinstance(array, Picked):
            array.copy(place)
        else:
            place[...] = array  # NumPy copies nothing if the array was made in this very place.
        at += (array.nbytes + 7) & ~7
    return at


def unpack(region: Array, arrays: Sequence[Carried]) -> None:
    at = 0
    for array in arrays:
        place: Array = np.ndarray(array.shape, array.dtype, region, at)
        if isinstance(array, Picked):
            array.fill(place)
        else:
            array[...] = place
        at += (array.nbytes + 7) & ~7

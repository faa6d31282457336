"""Reading whole tables from the servers, as they were at one moment."""

import contextlib
import functools
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

import numpy as np

from plait._base import Array
from plait.pserver._client.caller import Caller, Round, pause
from plait.pserver._client.connection import Connection
from plait.pserver._client.links import Request
from plait.pserver._errors import ServerError
from plait.pserver._spec import Spec
from plait.pserver._wire import Message

_T = TypeVar("_T")
_PIECE_BYTES = 4 << 20
_ATTEMPTS = 5


class _SnapshotLostError(ServerError):
    """The connection that held a snapshot broke. Another can be taken."""


class Snapshot:
    """Some tables, or all. The shards keep what it needs until its `with` block ends.

    Attributes:
        specs, drops: By name, the declarations and ages of the tables that every shard has.
    """

    def __init__(self, client: Caller, names: list[str] | None) -> None:
        self._client, self._token = client, secrets.token_hex(8)
        self.specs: dict[str, Spec] = {}
        self.drops: dict[str, int] = {}
        self._rows: dict[tuple[str, int], int] = {}  # By name and part.
        self._sources: dict[int, int] = {}  # For each part, the link that serves it.
        client._perform(functools.partial(self._take, names=names))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._connection.joined:  # Or else it has gone with the connection.
            self._client._perform(lambda c: c.call_all({"op": "release", "token": self._token}))

    def count(self, spec: Spec) -> int:
        return sum(self._rows[spec.name, part] for part in self._sources)

    def _take(self, connection: Connection, names: list[str] | None) -> None:
        deadline = time.monotonic() + self._client._timeout
        while True:
            cut = pause(connection, {"for": "export"})
            request = {"op": "snapshot", "token": self._token, "names": names, "cut": cut}
            replies = connection.call_all(request)
            if all("tables" in reply for reply in replies):
                break
            if time.monotonic() > deadline:
                raise TimeoutError("[export] expected all the shards to pause at one step in time")
        self._connection, (self.specs, self.drops) = connection, _on_every_shard(replies)
        self._sources = {p: at for at, share in enumerate(connection.shares) for p in share.served}
        for share, reply in zip(connection.shares, replies, strict=True):
            for spec, _, counts in reply["tables"]:
                self._rows |= {
                    (spec["name"], p): n for p, n in zip(share.served, counts, strict=True)
                }

    def pieces(self, spec: Spec, ids_only: bool = False) -> Iterator[Array]:
        """A table's weights, or else its ids, a piece at a time. Both come in the same order."""
        row, dtype = ((), np.int64) if ids_only else ((spec.width,), np.float32)
        length = rows_per_piece(self._client, spec)
        for part in spec.in_order(len(self._sources)):
            about = {"op": "read", "token": self._token, "name": spec.name, "part": part}
            for first in range(0, rows := self._rows[spec.name, part], length):
                piece = np.empty((min(length, rows - first), *row), dtype)
                message = about | {"ids": ids_only, "first": first, "count": len(piece)}
                request = Request(message, (), [piece])
                self._client._perform(functools.partial(self._read, request=request, part=part))
                yield piece

    def _read(self, connection: Connection, request: Request, part: int) -> None:
        if connection is not self._connection:
            raise _SnapshotLostError("[export] a connection broke while the tables were being read")
        connection.call([request], self._sources[part])


def with_snapshot(client: Caller, names: list[str] | None, use: Callable[[Snapshot], _T]) -> _T:
    """If a connection breaks, as when a replica fails, `use` starts again with a later snapshot."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(_SnapshotLostError), Snapshot(client, names) as snapshot:
            return use(snapshot)
    with Snapshot(client, names) as snapshot:
        return use(snapshot)


def declared(client: Caller) -> dict[str, Spec]:
    client._run(Round(None, []))  # This completes what a dead trainer had committed on some shards.
    return _on_every_shard(client._perform(lambda c: c.call_all({"op": "snapshot"})))[0]


def rows_per_piece(client: Caller, spec: Spec) -> int:
    size = min(_PIECE_BYTES, client._membership.settings["max_frame"] - 8)
    return max(1, size // (4 * spec.width + 8))


def _on_every_shard(replies: list[Message]) -> tuple[dict[str, Spec], dict[str, int]]:
    first, *others = ({(s["name"], drops): s for s, drops, _ in r["tables"]} for r in replies)
    specs = {key: Spec(**spec) for key, spec in first.items() if all(key in o for o in others)}
    shown = [key for key, spec in specs.items() if not spec.is_counter]
    return {name: specs[name, drops] for name, drops in shown}, dict(shown)

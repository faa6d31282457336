"""Asking the servers which tables and which rows they store."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from plait._base import Array
from plait.pserver._client.connection import Connection
from plait.pserver._client.links import Request
from plait.pserver._errors import ServerError
from plait.pserver._spec import Spec

if TYPE_CHECKING:
    from plait.pserver._client.client import Client
    from plait.pserver._client.tables import Table

_PAGE_IDS = 1 << 18


def declared(client: "Client") -> dict[str, Spec]:
    """The tables that every shard has."""
    first, *others = _listings(client)
    return {name: spec for name, (spec, _) in first.items() if all(name in o for o in others)}


def stored_ids(table: "Table") -> Iterator[Array]:
    """A sparse table's ids, a page at a time. Each row that lasts throughout comes exactly once."""
    client = table._client
    listings, run = _listings(client), client._membership.connection.progress.run
    page = min(_PAGE_IDS, client._membership.settings["max_frame"] // 8)

    def scan(connection: Connection, shard: int, first: int, ids: Array) -> int:
        if connection.progress.run != run:  # The rows are then in other slots.
            raise ServerError(f"[ids] the servers restarted while {table.name!r} was being listed")
        message = {"op": "scan", "name": table.name, "first": first, "count": len(ids)}
        return int(connection.call([Request(message, (), [ids])], shard)[0]["found"])

    for shard, listing in enumerate(listings):
        # A table that is missing is scanned all the same, for the shard's own error.
        slots = listing[table.name][1] if table.name in listing else 1
        for first in range(0, slots, page):
            ids = np.empty(min(page, slots - first), np.int64)
            yield ids[: client._perform(functools.partial(scan, shard=shard, first=first, ids=ids))]


def _listings(client: "Client") -> list[dict[str, tuple[Spec, int]]]:
    """For each shard, each table's declaration and number of slots."""
    client.exchange()  # This completes what a dead trainer had committed on only some shards.
    replies = client._perform(lambda connection: connection.call_all({"op": "list"}))
    return [{s["name"]: (Spec(**s), slots) for s, slots in reply["tables"]} for reply in replies]

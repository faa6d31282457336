"""A push and its pulls, checked and cut into one part for each shard."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from plait import _core
from plait._base import Array
from plait.pserver._client.links import Request
from plait.pserver._wire import Action


class Part(NamedTuple):
    """One shard's share of a push or a pull: a number of rows, and the arrays to send."""

    rows: int
    arrays: list[Array]


class Change(NamedTuple):
    """What a push or an edit does to one table."""

    table: str
    action: Action
    parts: list[Part]


class Pull(NamedTuple):
    table: str
    parts: list[Part]
    targets: list[Array]  # Each shard's reply is read into one.
    result: Callable[[], Array]


@dataclasses.dataclass(eq=False)
class Push:
    """One step or edit. It keeps its identity over retries, while its number is chosen on each."""

    changes: list[Change]
    rates: dict[str, float]  # The learning rates that the shards have yet to hear of.
    edit: bool = False  # Edits are numbered apart from steps, and join no round.
    taken: bool = False  # Whether the shards are known to have it.
    promised_as: int | None = None  # The number that the client gave it while they were silent.
    thread: int | None = None  # The thread that is sending it, if one still is.

    def copy_arrays(self) -> None:
        """Let the caller change its own."""
        for change in self.changes:
            change.parts[:] = copied(change.parts)

    def is_finite(self) -> bool:
        arrays = [a for change in self.changes for part in change.parts for a in part.arrays]
        return all(math.isfinite(_core.euclidean_norm(a)) for a in arrays if a.dtype.kind == "f")


def copied(parts: list[Part]) -> list[Part]:
    return [Part(rows, [array.copy() for array in arrays]) for rows, arrays in parts]


def requests_for(
    orders: Mapping[str, object], changes: Sequence[Change], pulls: Sequence[Pull], shards: int
) -> list[Request]:
    requests = []
    for shard in range(shards):
        pushed, pulled, arrays, targets = [], [], [], []
        for table, action, parts in changes:
            pushed.append((table, parts[shard].rows, action))
            arrays += parts[shard].arrays
        for table, parts, shares, _ in pulls:
            pulled.append((table, parts[shard].rows))
            arrays += parts[shard].arrays
            targets.append(shares[shard])
        message = {"op": "exchange", **orders, "push": pushed, "pull": pulled}
        requests.append(Request(message, arrays, targets))
    return requests

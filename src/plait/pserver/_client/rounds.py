"""A push and its pulls, checked and cut into the parts of their tables."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plait._base import Array
from plait.pserver._client.links import Request
from plait.pserver._spec import Spec
from plait.pserver._wire import Action, Carried, Message


class Share(NamedTuple):
    """The parts that a shard has a copy of, and those of them that it answers pulls for."""

    held: Sequence[int]
    served: Sequence[int]


class Handle:
    """What a client knows of a table."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._drops = 0  # How often its name had been dropped. It tells it from a successor.
        self._is_dropped = False
        self._lr: float = spec.rule.lr
        self._weight_decay: float = spec.rule.weight_decay


class Part(NamedTuple):
    """What a push or a pull has for one part: a number of rows, and the arrays to send."""

    rows: int
    arrays: list[Carried]


class Change(NamedTuple):
    """What a push or an edit does to one table."""

    table: Handle
    action: Action
    parts: list[Part]
    decay: float | None = None  # The weight decay, if it is not the declared one.


class Pull(NamedTuple):
    table: Handle
    parts: list[Part]
    targets: list[Carried]  # Each part is read into one. Together they are the result.
    result: Array


@dataclasses.dataclass(eq=False)
class Push:
    """One step or edit. It keeps its identity over retries, while its number is chosen on each."""

    changes: list[Change]
    rates: dict[Handle, float]  # The learning rates that the shards have yet to hear of.
    edit: bool = False  # Edits are numbered apart from steps, and join no round.
    taken: bool = False  # Whether the shards are known to have it.
    promised_as: int | None = None  # The number that the client gave it while they were silent.
    thread: int | None = None  # The thread that is sending it, if one still is.
    clip: float | None = None  # The largest norm that its round's gradient may have.

    def scale(self, factor: float) -> None:
        """Clip it. Its counter's decay, which has no other use, tells the others the factor."""
        changes = []
        for table, action, parts, decay in self.changes:
            if type(action) is float:
                parts = [Part(n, [*ids, values.copy() * factor]) for n, (*ids, values) in parts]
                decay = factor if table._spec.is_counter else decay
            changes.append(Change(table, action, parts, decay))
        self.changes, self.clip = changes, None

    def copy_arrays(self) -> None:
        """Let the caller change its own."""
        for change in self.changes:
            change.parts[:] = copied(change.parts)

    def is_finite(self) -> bool:
        arrays = (a for change in self.changes for part in change.parts for a in part.arrays)
        return all(np.isfinite(array.copy()).all() for array in arrays)


def copied(parts: list[Part]) -> list[Part]:
    return [Part(rows, [array.copy() for array in arrays]) for rows, arrays in parts]


def listed(rates: Mapping[Handle, float]) -> list[tuple[str, int, float]]:
    return [(table._spec.name, table._drops, lr) for table, lr in rates.items()]


def requests_for(
    orders: Message, changes: Sequence[Change], pulls: Sequence[Pull], shares: Sequence[Share]
) -> list[Request]:
    requests = []
    for held, served in shares:
        pushed, pulled, arrays, targets = [], [], [], []
        message = {"op": "exchange", **orders}
        for table, action, parts, decay in changes:
            for part in held:
                pushed.append((table._spec.name, table._drops, part, parts[part].rows, action))
                arrays += parts[part].arrays
            if decay is not None:
                message.setdefault("decays", {})[table._spec.name] = decay
        for table, parts, places, result in pulls:
            for part in served:
                if places[part].nbytes or not result.size:  # Most small tables lie in one part.
                    pulled.append((table._spec.name, table._drops, part, parts[part].rows))
                    arrays += parts[part].arrays
                    targets.append(places[part])
        if len(held) > len(served):  # A pull stores new rows, so the other copies hear of it too.
            for table, parts, *_ in pulls:
                spec = table._spec
                for part in held if spec.sparse and spec.max_rows is None else ():
                    if part not in served:
                        entry = spec.name, table._drops, part, parts[part].rows
                        message.setdefault("store", []).append(entry)
                        arrays += parts[part].arrays
        if pushed:
            message["push"] = pushed
        if pulled:
            message["pull"] = pulled
        requests.append(Request(message, arrays, targets))
    return requests

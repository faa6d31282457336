"""Applying the pushes and edits that a shard has accepted, so that none is seen in part."""

import collections
import dataclasses
import time
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from plait import _core
from plait._base import Array
from plait.pserver._server.storage import DenseStorage, Parts, SparseStorage, Storage, Tables
from plait.pserver._wire import ASSIGN, DELETE, Action, Message

LARGEST_FLOAT32 = 3.4e38
_LATENCIES_KEPT = 1000


@dataclasses.dataclass(slots=True)
class Change:
    """What one push or edit does to one table."""

    table: Storage
    action: Action
    ids: Array | None  # Of the rows of `values`. None means all of a dense block.
    values: Array
    bound: float = 0.0  # No gradient is larger, even when repeated rows are added up.
    decay: float | None = None  # The weight decay, if it is not the declared one.


Push: TypeAlias = list[Change]


class Backlog:
    """The updates that are due.

    One stays here only while the reply to its push is being sent, or if memory has run out. A
    table's update happens whole or not at all, and `apply` must succeed before anything reads the
    tables. So a push that has been accepted is neither lost nor seen in part.

    Attributes:
        latencies: For the last rounds, the seconds from the first push's arrival to the update.
    """

    def __init__(self, parts: Parts) -> None:
        self.latencies: collections.deque[float] = collections.deque(maxlen=_LATENCIES_KEPT)
        self._parts = parts
        self._updates: collections.deque[_Update] = collections.deque()
        self._arrivals: list[float] = []

    def __bool__(self) -> bool:
        return bool(self._updates)

    def add_round(self, pushes: Sequence[Push], mean: bool, arrival: float | None = None) -> None:
        """Each table gets one update, with its gradients added in the order of the pushes."""
        updates: dict[Storage, _Update] = {}
        for push in pushes:
            for change in push:
                if change.table not in updates:
                    updates[change.table] = _Update(change.table, 1 / len(pushes) if mean else 1.0)
                updates[change.table].include(change)
        self._updates.extend(updates.values())
        if arrival is not None:
            self._arrivals.append(arrival)

    def apply(self) -> None:
        while self._updates:
            self._updates[0].apply(self._parts)
            self._updates.popleft()
        while self._arrivals:
            self.latencies.append(time.monotonic() - self._arrivals.pop(0))


def measure(pushes: Sequence[Push], mean: bool, parts: Sequence[int]) -> Message:
    """These parts' share of a round's squared norm, or the factor if a push is clipped already."""
    by_table: dict[Storage, list[Change]] = {}
    for change in (change for push in pushes for change in push if type(change.action) is float):
        if change.table.spec.is_counter and change.decay is not None:
            return {"factor": change.decay}
        if change.table.part in parts and change.values.size:
            by_table.setdefault(change.table, []).append(change)
    squares, adding = 0.0, _core.Coefficients()
    adding.rate = -1 / len(pushes) if mean else -1  # So SGD adds gradients up, by row too.
    for table, changes in by_table.items():
        listed = [change.ids for change in changes if change.ids is not None]
        rows = np.unique(np.concatenate(listed)) if len(listed) == len(changes) else table.ids()
        total = np.zeros((len(rows), table.spec.width), np.float32)
        for change in changes:
            places = None if change.ids is None else rows.searchsorted(change.ids).astype("u4")
            _core.apply_rule("sgd", adding, total, [], places, change.values)
        squares += _core.euclidean_norm(total) ** 2
    return {"squares": squares}


class _Update:
    """One table's part of a round. After a `MemoryError`, `apply` can be called again."""

    __slots__ = ("_edit", "_gradients", "_scale", "_table")

    def __init__(self, table: Storage, scale: float) -> None:
        self._table, self._scale = table, scale
        self._edit: Change | None = None  # It goes before the gradients.
        self._gradients: list[Change] = []

    def include(self, change: Change) -> None:
        if type(change.action) is float:
            self._gradients.append(change)
        elif self._edit is None:  # The lowest rank's new weights count.
            self._edit = change

    def apply(self, parts: Parts) -> None:
        table = self._table
        tables = parts[table.part]
        if not tables.has(table):  # It was dropped while this push waited for its round.
            return
        if self._edit is not None:
            _apply_edit(self._edit, tables)
        if not self._gradients:
            return
        if len(self._gradients) > 1:
            self._merge()
        (gradient,), count = self._gradients, table.updates + 1
        coefficients = table.spec.rule.coefficients(count, float(gradient.action), gradient.decay)
        coefficients.scale = self._scale
        table.update(coefficients, gradient.ids, gradient.values)
        table.updates = count

    def _merge(self) -> None:
        """Make one gradient of several. Their values lie in buffers that the shard may change."""
        if self._scale != 1 and sum(g.bound for g in self._gradients) >= LARGEST_FLOAT32:
            # The sum could overflow, though the mean cannot, so divide first.
            scaled = [
                dataclasses.replace(g, values=g.values * self._scale) for g in self._gradients
            ]
            self._gradients, self._scale = scaled, 1.0
        table, gradients, first = self._table, self._gradients, self._gradients[0]
        ids = [g.ids for g in gradients if g.ids is not None]
        if not ids:
            while len(gradients) > 1:
                first.values += gradients[1].values
                del gradients[1]
        elif len(ids) == len(gradients):
            values = np.concatenate([g.values for g in gradients])
            self._gradients = [dataclasses.replace(first, ids=np.concatenate(ids), values=values)]
        else:
            assert isinstance(table, DenseStorage)
            total = np.zeros((table.rows, table.spec.width), np.float32)
            for gradient in gradients:
                if gradient.ids is None:
                    total += gradient.values
                else:
                    np.add.at(total, table.locate(gradient.ids), gradient.values)
            self._gradients = [dataclasses.replace(first, ids=None, values=total)]


def _apply_edit(edit: Change, tables: Tables) -> None:
    if edit.action == ASSIGN:
        edit.table.assign(edit.ids, edit.values)
    elif edit.action == DELETE:
        assert isinstance(edit.table, SparseStorage) and edit.ids is not None
        edit.table.delete(edit.ids)
    else:
        tables.drop(edit.table.spec.name)

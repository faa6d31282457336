"""Applying the pushes that a shard has accepted, so that none is seen in part."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from plait._base import Array
from plait.pserver._server.storage import DenseStorage, Storage

LARGEST_FLOAT32 = 3.4e38


@dataclasses.dataclass(slots=True)
class Change:
    """What one push does to one table: a gradient, or with `lr=None` new weights."""

    table: Storage
    lr: float | None
    ids: Array | None  # Of the rows of `values`. None means all of a dense block.
    values: Array
    bound: float = 0.0  # No gradient is larger, even when repeated rows are added up.
    places: Array | None = None

    def locate(self) -> None:
        """Find the rows. This stores a sparse table's new ones, so it comes after every check."""
        self.places = None if self.ids is None else self.table.locate(self.ids)


Push: TypeAlias = list[Change]


class Backlog:
    """The updates that are due. It is empty unless memory ran out while one was being applied.

    A table's update happens whole or not at all, and `apply` must succeed before anything reads
    the tables. So a push that has been accepted is neither lost nor seen in part.
    """

    def __init__(self) -> None:
        self._updates: collections.deque[_Update] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self._updates)

    def add_round(self, pushes: Sequence[Push], mean: bool) -> None:
        """Each table gets one update, with its gradients added in the order of the pushes."""
        updates: dict[Storage, _Update] = {}
        for push in pushes:
            for change in push:
                if change.table not in updates:
                    updates[change.table] = _Update(change.table, 1 / len(pushes) if mean else 1.0)
                updates[change.table].include(change)
        self._updates.extend(updates.values())

    def apply(self) -> None:
        while self._updates:
            self._updates[0].apply()
            self._updates.popleft()


class _Update:
    """One table's part of a round. After a `MemoryError`, `apply` can be called again."""

    def __init__(self, table: Storage, scale: float) -> None:
        self._table, self._scale = table, scale
        self._weights: Change | None = None
        self._gradients: list[Change] = []

    def include(self, change: Change) -> None:
        if change.lr is not None:
            self._gradients.append(change)
        elif self._weights is None:  # The lowest rank's weights count.
            self._weights = change

    def apply(self) -> None:
        table = self._table
        if self._weights is not None:
            assert isinstance(table, DenseStorage)
            table.assign(self._weights.places, self._weights.values)
        if not self._gradients:
            return
        if len(self._gradients) > 1:
            self._merge()
        (gradient,), count = self._gradients, table.updates + 1
        assert gradient.lr is not None
        coefficients = table.spec.rule.coefficients(count, gradient.lr)
        coefficients.scale = self._scale
        table.update(coefficients, gradient.places, gradient.values)
        table.updates = count

    def _merge(self) -> None:
        """Make one gradient of several. Their values lie in buffers that the shard may change."""
        if self._scale != 1 and sum(g.bound for g in self._gradients) >= LARGEST_FLOAT32:
            # The sum could overflow, though the mean cannot, so divide first.
            scaled = [
                dataclasses.replace(g, values=g.values * self._scale) for g in self._gradients
            ]
            self._gradients, self._scale = scaled, 1.0
        gradients, first = self._gradients, self._gradients[0]
        places = [g.places for g in gradients if g.places is not None]
        if not places:
            while len(gradients) > 1:
                first.values += gradients[1].values
                del gradients[1]
        elif len(places) == len(gradients):
            values = np.concatenate([g.values for g in gradients])
            self._gradients = [
                dataclasses.replace(first, places=np.concatenate(places), values=values)
            ]
        else:
            total = np.zeros((self._table.rows, self._table.spec.width), np.float32)
            for gradient in gradients:
                if gradient.places is None:
                    total += gradient.values
                else:
                    np.add.at(total, gradient.places, gradient.values)
            self._gradients = [dataclasses.replace(first, places=None, values=total)]

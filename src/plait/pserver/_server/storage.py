"""One shard's part of a table: its weights, its rule's state, and the update."""

import hashlib
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from plait import _core
from plait._base import Array
from plait.pserver._errors import ProtocolError
from plait.pserver._spec import Spec, owners

# Checkpoints pass through memory this many floats at a time.
_PIECE_FLOATS = 1 << 21


class Gradient(NamedTuple):
    """What one push holds for one table, checked, so that applying it cannot fail."""

    table: "Storage"
    lr: float
    places: Array | None  # Where each row of `values` goes. None for all of a dense block.
    values: Array


class DenseStorage:
    def __init__(self, spec: Spec, shard: int, shards: int) -> None:
        self.spec, self.updates = spec, 0
        block = spec.block(shard, shards)
        self._first, self.rows = block.start, block.stop - block.start
        self._weights = np.zeros((self.rows, spec.width), np.float32)
        self._state = [np.zeros_like(self._weights) for _ in range(len(spec.rule.state_names))]
        self._loan: weakref.ref[Array] | None = None

    @property
    def bytes(self) -> int:
        return self._weights.nbytes * (1 + len(self._state))

    def fill(self, initial: Array) -> None:
        self._weights[...] = initial

    def check(self, ids: Array | None) -> None:
        if ids is not None and ((ids < self._first) | (ids >= self._first + self.rows)).any():
            raise ProtocolError(f"[push] expected rows of {self.spec.name!r} that this shard holds")

    def locate(self, ids: Array | None) -> Array | None:
        return None if ids is None else ids - self._first

    def read(self, ids: Array | None) -> Array:
        """The weights, not copied. While the result lives, updates go to another buffer."""
        if ids is not None:
            rows: Array = self._weights[ids - self._first]
            return rows
        view = self._lent()
        if view is None:
            view = self._weights[:]
            self._loan = weakref.ref(view)
        return view

    def update(self, coefficients: _core.Coefficients, gradients: Sequence[Gradient]) -> None:
        if self._lent() is not None:
            self._weights, self._loan = self._weights.copy(), None
        if any(gradient.places is None for gradient in gradients):
            self._apply(coefficients, self._weights, self._sum(gradients), self._state)
            return
        places, values = _joined(gradients)
        rows, repeats = np.unique(places, return_inverse=True)
        total = np.zeros((len(rows), self.spec.width), np.float32)
        np.add.at(total, repeats, values)
        weights, state = self._weights[rows], [array[rows] for array in self._state]
        self._apply(coefficients, weights, total, state)
        for array, part in zip([self._weights, *self._state], [weights, *state], strict=True):
            array[rows] = part

    def dump(self) -> Iterator[tuple[Array, Array]]:
        """Row numbers, and for each a record: its weights and then its state."""
        for piece in _pieces(self.spec, self.rows):
            records = np.stack([array[piece] for array in [self._weights, *self._state]], axis=1)
            yield np.arange(piece.start, piece.stop) + self._first, records

    def load(self, ids: Array, records: Array) -> None:
        """Take this shard's share of what any shard dumped."""
        ours = (ids >= self._first) & (ids < self._first + self.rows)
        for index, array in enumerate([self._weights, *self._state]):
            array[ids[ours] - self._first] = records[ours, index]

    def _lent(self) -> Array | None:
        return None if self._loan is None else self._loan()

    def _sum(self, gradients: Sequence[Gradient]) -> Array:
        first, *others = gradients
        total = first.values  # It lies in the buffer that received it, which is ours to change.
        if first.places is not None:
            total, others = np.zeros_like(self._weights), list(gradients)
        for gradient in others:
            if gradient.places is None:
                total += gradient.values
            else:
                np.add.at(total, gradient.places, gradient.values)
        return total

    def _apply(
        self, coefficients: _core.Coefficients, weights: Array, total: Array, state: list[Array]
    ) -> None:
        _core.apply_rule(self.spec.rule.kernel, coefficients, weights, state, None, total)


class SparseStorage:
    def __init__(self, spec: Spec, shard: int, shards: int) -> None:
        self.spec, self.updates = spec, 0
        self._shard, self._shards = shard, shards
        key = hashlib.blake2b(f"{spec.seed} {spec.name}".encode(), digest_size=8).digest()
        self._store = _core.RowStore(
            spec.rule.kernel, spec.width, int.from_bytes(key), spec.init_scale
        )

    @property
    def rows(self) -> int:
        return len(self._store)

    @property
    def bytes(self) -> int:
        return self._store.bytes

    def check(self, ids: Array | None) -> None:
        if ids is None:
            raise ProtocolError(f"[pserver] expected ids for the sparse table {self.spec.name!r}")

    def locate(self, ids: Array | None) -> Array:
        assert ids is not None
        places = np.empty(len(ids), np.uint32)
        self._store.insert(ids, places)
        return places

    def read(self, ids: Array | None) -> Array:
        assert ids is not None
        rows = np.empty((len(ids), self.spec.width), np.float32)
        if self._store.read(ids, rows):
            self.locate(ids)
        return rows

    def update(self, coefficients: _core.Coefficients, gradients: Sequence[Gradient]) -> None:
        self._store.update(coefficients, *_joined(gradients))

    def dump(self) -> Iterator[tuple[Array, Array]]:
        for piece in _pieces(self.spec, self.rows):
            ids = np.empty(piece.stop - piece.start, np.int64)
            records = np.empty(
                (len(ids), 1 + len(self.spec.rule.state_names), self.spec.width), np.float32
            )
            self._store.dump(piece.start, ids, records)
            yield ids, records

    def load(self, ids: Array, records: Array) -> None:
        ours = owners(ids, self._shards) == self._shard
        self._store.load(ids[ours], records[ours])


Storage: TypeAlias = DenseStorage | SparseStorage


def make_storage(spec: Spec, shard: int, shards: int) -> Storage:
    return (SparseStorage if spec.sparse else DenseStorage)(spec, shard, shards)


def apply_round(pushes: Sequence[Sequence[Gradient]], scale: float) -> None:
    """Update each table once, with `scale` times the sum of its gradients in their order."""
    by_table: dict[Storage, list[Gradient]] = {}
    for push in pushes:
        for gradient in push:
            by_table.setdefault(gradient.table, []).append(gradient)
    for table, gradients in by_table.items():
        table.updates += 1
        coefficients = table.spec.rule.coefficients(table.updates, gradients[0].lr)
        coefficients.scale = scale
        table.update(coefficients, gradients)


def _joined(gradients: Sequence[Gradient]) -> tuple[Array, Array]:
    places = [gradient.places for gradient in gradients if gradient.places is not None]
    if len(gradients) == 1:
        return places[0], gradients[0].values
    return np.concatenate(places), np.concatenate([gradient.values for gradient in gradients])


def _pieces(spec: Spec, rows: int) -> Iterator[slice]:
    stride = 1 + _PIECE_FLOATS // (1 + spec.width * (1 + len(spec.rule.state_names)))
    return (slice(start, min(start + stride, rows)) for start in range(0, rows, stride))

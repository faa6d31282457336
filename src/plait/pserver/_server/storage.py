"""One part of a table: its weights, its update rule's state, and how they change."""

import abc
import collections
import contextlib
import hashlib
import weakref
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from plait import _core
from plait._base import Array
from plait.memory import default_pool
from plait.pserver._errors import ProtocolError
from plait.pserver._spec import Spec, owners

# Records pass through memory this many floats at a time.
_PIECE_FLOATS = 1 << 20
_LEAST_TO_SHRINK = 1 << 22  # In bytes.

# It is told the ids of rows just before they change. `None` is all of a dense block.
Watcher: TypeAlias = Callable[[Array | None], None]


class Storage(abc.ABC):
    """Rows are named by *ids*, which are the same on every shard.

    A *record* is a row's weights, followed by its state.

    Attributes:
        updates: How many updates it has had. Adam corrects its means by this.
        rates: The learning rate that each rank last set.
        default_rate: The learning rate of the other ranks.
    """

    def __init__(self, spec: Spec, part: int) -> None:
        self.spec, self.part, self.updates = spec, part, 0
        self.watchers: list[Watcher] = []
        self.rates: dict[int, float] = {}
        self.default_rate = spec.rule.lr

    def rate_of(self, rank: int | None) -> float:
        return self.default_rate if rank is None else self.rates.get(rank, self.default_rate)

    @property
    @abc.abstractmethod
    def rows(self) -> int:
        """How many rows it stores."""

    @property
    @abc.abstractmethod
    def bytes(self) -> int:
        """The memory that they take."""

    @abc.abstractmethod
    def holds(self, ids: Array) -> Array:
        """For each id, whether its row belongs in this part."""

    @abc.abstractmethod
    def stores(self, ids: Array) -> Array:
        """For each id, whether its row is here."""

    @abc.abstractmethod
    def ids(self) -> Array:
        """Those of all its rows. In a capped table, the least recently pushed come first."""

    @abc.abstractmethod
    def check(self, ids: Array | None) -> None:
        """Raise unless a request may name these rows. `None` is all of a dense block."""

    @abc.abstractmethod
    def read(self, ids: Array | None, *, store: bool = False, out: Array | None = None) -> Array:
        """The weights, which may or may not be put in `out`.

        A sparse table keeps the rows that this makes only if `store` is set, and it has no cap.
        """

    @abc.abstractmethod
    def assign(self, ids: Array | None, weights: Array) -> None:
        """Set the weights, and leave the rule's state; or change nothing."""

    @abc.abstractmethod
    def update(self, coefficients: _core.Coefficients, ids: Array | None, values: Array) -> None:
        """Apply the rule to gradients, adding those of a repeated row; or change nothing."""

    @abc.abstractmethod
    def records(self, ids: Array) -> Array:
        """Those of rows that it stores."""

    @abc.abstractmethod
    def load(self, ids: Array, records: Array) -> None:
        """Take this part's share of any records."""

    def dump(self) -> Iterator[tuple[Array, Array]]:
        """All ids and their records, a piece at a time."""
        return ((ids, self.records(ids)) for ids in self.in_pieces(self.ids()))

    def in_pieces(self, ids: Array) -> list[Array]:
        stride = 1 + _PIECE_FLOATS // (1 + self.spec.width * self.depth)
        return [ids[start : start + stride] for start in range(0, len(ids), stride)]

    @property
    def depth(self) -> int:
        """How many rows of floats a record has."""
        return 1 + len(self.spec.rule.state_names)

    def release(self) -> None:  # noqa: B027
        """Give back the memory that would stay in the pool. The table is then unusable."""

    def _tell_watchers(self, ids: Array | None) -> None:
        for watcher in self.watchers:
            watcher(ids)


class DenseStorage(Storage):
    def __init__(self, spec: Spec, part: int, shards: int) -> None:
        super().__init__(spec, part)
        self.block = spec.block(part, shards)
        self._weights = np.zeros((self.block.stop - self.block.start, spec.width), np.float32)
        self._state = [np.zeros_like(self._weights) for _ in spec.rule.state_names]
        self._view: weakref.ref[Array] | None = None  # It lives while a reply is being sent.

    @property
    def rows(self) -> int:
        return len(self._weights)

    @property
    def bytes(self) -> int:
        return self._weights.nbytes * (1 + len(self._state))

    def holds(self, ids: Array) -> Array:
        ours: Array = (ids >= self.block.start) & (ids < self.block.stop)
        return ours

    def stores(self, ids: Array) -> Array:
        return self.holds(ids)

    def ids(self) -> Array:
        return np.arange(self.block.start, self.block.stop)

    def check(self, ids: Array | None) -> None:
        if ids is not None and not self.holds(ids).all():
            raise ProtocolError(f"[push] expected rows of {self.spec.name!r} that this shard holds")

    def locate(self, ids: Array) -> Array:
        return np.asarray(ids - self.block.start, np.uint32)

    def read(self, ids: Array | None, *, store: bool = False, out: Array | None = None) -> Array:
        if ids is not None:
            return self._weights[self.locate(ids)]
        view = None if self._view is None else self._view()
        if view is None:
            view = self._weights[:]
            self._view = weakref.ref(view)
        return view

    def assign(self, ids: Array | None, weights: Array) -> None:
        self._tell_watchers(ids)
        self._writable()[slice(None) if ids is None else self.locate(ids)] = weights

    def update(self, coefficients: _core.Coefficients, ids: Array | None, values: Array) -> None:
        self._tell_watchers(ids)
        kernel, places = self.spec.rule.kernel, None if ids is None else self.locate(ids)
        _core.apply_rule(kernel, coefficients, self._writable(), self._state, places, values)

    def records(self, ids: Array) -> Array:
        places = self.locate(ids)
        return np.stack([a.take(places, axis=0) for a in [self._weights, *self._state]], axis=1)

    def load(self, ids: Array, records: Array) -> None:
        ours = self.holds(ids)
        for index, array in enumerate([self._weights, *self._state]):
            array[self.locate(ids[ours])] = records[ours, index]

    def _writable(self) -> Array:
        """Copy on write: a pull sends the weights from where they lie, so those must not change."""
        if self._view is not None and self._view() is not None:
            self._weights, self._view = self._weights.copy(), None
        return self._weights


class SparseStorage(Storage):
    def __init__(self, spec: Spec, part: int, shards: int) -> None:
        super().__init__(spec, part)
        self._shards = shards
        self._store = self._empty_store()

    @property
    def rows(self) -> int:
        return len(self._store)

    @property
    def bytes(self) -> int:
        return self._store.bytes

    def holds(self, ids: Array) -> Array:
        ours: Array = owners(ids, self._shards) == self.part
        return ours

    def stores(self, ids: Array) -> Array:
        self._store.contains(ids, found := np.empty(len(ids), bool))
        return found

    def ids(self, most: int | None = None) -> Array:
        self._store.list(
            ids := np.empty(self.rows if most is None else min(most, self.rows), np.int64)
        )
        return ids

    def check(self, ids: Array | None) -> None:
        if ids is None:
            raise ProtocolError(f"[pserver] expected ids for the sparse table {self.spec.name!r}")

    def reserve(self, rows: int) -> None:
        """Take the memory for this many new rows, so that a push can be refused for lack of it."""
        self._store.reserve(rows)

    def read(self, ids: Array | None, *, store: bool = False, out: Array | None = None) -> Array:
        assert ids is not None
        rows = np.empty((len(ids), self.spec.width), np.float32) if out is None else out
        if self._store.read(ids, rows) and store and self.spec.max_rows is None:
            self.touch(ids)
        return rows

    def assign(self, ids: Array | None, weights: Array) -> None:
        assert ids is not None
        self._tell_watchers(ids)
        self._store.assign(ids, weights)

    def update(self, coefficients: _core.Coefficients, ids: Array | None, values: Array) -> None:
        assert ids is not None
        self._tell_watchers(ids)
        self._store.update(coefficients, ids, values)

    def delete(self, ids: Array) -> None:
        self._tell_watchers(ids)
        self._store.erase(ids)
        if 4 * self.rows < self._store.peak and self.bytes >= _LEAST_TO_SHRINK:
            with contextlib.suppress(MemoryError):  # New rows can still use the room.
                self._shrink()

    def release(self) -> None:
        del self._store
        default_pool().trim()

    def touch(self, ids: Array) -> None:
        """Store the rows that are missing. With a cap, all count as just pushed, in this order."""
        self._tell_watchers(ids)
        self._store.insert(ids)

    def records(self, ids: Array) -> Array:
        records = np.empty((len(ids), self.depth, self.spec.width), np.float32)
        self._store.dump(ids, records)
        return records

    def load(self, ids: Array, records: Array) -> None:
        ours = self.holds(ids)
        self._store.load(ids[ours], records[ours])

    def _empty_store(self) -> _core.RowStore:
        spec = self.spec
        seed = hashlib.blake2b(f"{spec.seed} {spec.name}".encode(), digest_size=8).digest()
        cap = spec.cap(self.part, self._shards)
        return _core.RowStore(
            spec.rule.kernel, spec.width, int.from_bytes(seed), spec.init_scale, cap
        )

    def _shrink(self) -> None:
        smaller = self._empty_store()
        for ids, records in self.dump():
            smaller.load(ids, records)
        self._store = smaller
        default_pool().trim()


class Tables(dict[str, Storage]):
    """One part of every table, by name.

    Attributes:
        drops: How often each name has been dropped. It tells a table from a later one of its name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.drops: collections.Counter[str] = collections.Counter()

    def has(self, table: Storage) -> bool:
        return self.get(table.spec.name) is table

    def drop(self, name: str) -> None:
        self.drops[name] += 1
        if not (table := self.pop(name)).watchers:
            table.release()


Parts: TypeAlias = dict[int, Tables]  # What a shard holds: one part, or with replicas several.


def make_storage(spec: Spec, part: int, shards: int) -> Storage:
    return (SparseStorage if spec.sparse else DenseStorage)(spec, part, shards)

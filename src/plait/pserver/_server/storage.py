"""One shard's part of a table: its weights, its update rule's state, and how they change."""

import abc
import collections
import hashlib
import weakref
from collections.abc import Iterator

import numpy as np

from plait import _core
from plait._base import Array
from plait.memory import default_pool
from plait.pserver._errors import ProtocolError
from plait.pserver._spec import Spec, owners

# A checkpoint passes through memory this many floats at a time.
_PIECE_FLOATS = 1 << 21


class Storage(abc.ABC):
    """Rows are named by *ids*, which are the same on every shard.

    A *record* is a row's weights, followed by its state.

    Attributes:
        updates: How many updates it has had. Adam corrects its means by this.
        rates: The learning rate that each rank last set.
        default_rate: The learning rate of the other ranks.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec, self.updates = spec, 0
        self.rates: dict[int, float] = {}
        self.default_rate = spec.rule.lr

    def rate_of(self, rank: int | None) -> float:
        return self.default_rate if rank is None else self.rates.get(rank, self.default_rate)

    @property
    @abc.abstractmethod
    def rows(self) -> int:
        """How many rows this shard stores."""

    @property
    @abc.abstractmethod
    def bytes(self) -> int:
        """The memory that they take."""

    @abc.abstractmethod
    def holds(self, ids: Array) -> Array:
        """For each id, whether its row belongs on this shard."""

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
    def dump(self) -> Iterator[tuple[Array, Array]]:
        """All ids and their records, a piece at a time."""

    @abc.abstractmethod
    def load(self, ids: Array, records: Array) -> None:
        """Take this shard's share of a piece that any shard dumped."""

    def release(self) -> None:  # noqa: B027
        """Give back the memory that would stay in the pool. The table is then unusable."""

    def _pieces(self) -> Iterator[slice]:
        record = self.spec.width * (1 + len(self.spec.rule.state_names))
        stride, rows = 1 + _PIECE_FLOATS // (1 + record), self.rows
        return (slice(start, min(start + stride, rows)) for start in range(0, rows, stride))


class DenseStorage(Storage):
    def __init__(self, spec: Spec, shard: int, shards: int) -> None:
        super().__init__(spec)
        self.block = spec.block(shard, shards)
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
        self._writable()[slice(None) if ids is None else self.locate(ids)] = weights

    def update(self, coefficients: _core.Coefficients, ids: Array | None, values: Array) -> None:
        kernel, places = self.spec.rule.kernel, None if ids is None else self.locate(ids)
        _core.apply_rule(kernel, coefficients, self._writable(), self._state, places, values)

    def dump(self) -> Iterator[tuple[Array, Array]]:
        for piece in self._pieces():
            records = np.stack([array[piece] for array in [self._weights, *self._state]], axis=1)
            yield np.arange(piece.start, piece.stop) + self.block.start, records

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
    def __init__(self, spec: Spec, shard: int, shards: int) -> None:
        super().__init__(spec)
        self._shard, self._shards = shard, shards
        seed = hashlib.blake2b(f"{spec.seed} {spec.name}".encode(), digest_size=8).digest()
        self._store = _core.RowStore(
            spec.rule.kernel,
            spec.width,
            int.from_bytes(seed),
            spec.init_scale,
            spec.cap(shard, shards),
        )

    @property
    def rows(self) -> int:
        return len(self._store)

    @property
    def bytes(self) -> int:
        return self._store.bytes

    def holds(self, ids: Array) -> Array:
        ours: Array = owners(ids, self._shards) == self._shard
        return ours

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
            self._store.insert(ids)
        return rows

    def assign(self, ids: Array | None, weights: Array) -> None:
        assert ids is not None
        self._store.assign(ids, weights)

    def update(self, coefficients: _core.Coefficients, ids: Array | None, values: Array) -> None:
        assert ids is not None
        self._store.update(coefficients, ids, values)

    def delete(self, ids: Array) -> None:
        self._store.erase(ids)

    def release(self) -> None:
        del self._store
        default_pool().trim()

    def touch(self, ids: Array) -> None:
        """Count these rows as just pushed, in this order."""
        self._store.insert(ids)

    @property
    def slots(self) -> int:
        """A row stays in one slot, numbered below this, until it is deleted or evicted."""
        return self._store.end

    def scan(self, first: int, count: int) -> tuple[Array, int]:
        """An array of `count`, and how many ids from the slots after `first` it begins with."""
        ids = np.zeros(count, np.int64)
        return ids, self._store.scan(first, ids)

    def dump(self) -> Iterator[tuple[Array, Array]]:
        arrays, previous = 1 + len(self.spec.rule.state_names), None
        for piece in self._pieces():
            ids = np.empty(piece.stop - piece.start, np.int64)
            records = np.empty((len(ids), arrays, self.spec.width), np.float32)
            self._store.dump(previous, ids, records)
            previous = int(ids[-1])
            yield ids, records

    def load(self, ids: Array, records: Array) -> None:
        ours = self.holds(ids)
        self._store.load(ids[ours], records[ours])


class Tables(dict[str, Storage]):
    """A shard's tables, by name.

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
        self.pop(name).release()


def make_storage(spec: Spec, shard: int, shards: int) -> Storage:
    return (SparseStorage if spec.sparse else DenseStorage)(spec, shard, shards)

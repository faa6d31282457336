"""A table's weights as they were at one moment, while training goes on."""

import numpy as np

from plait._base import Array
from plait.pserver._errors import ProtocolError
from plait.pserver._server.storage import SparseStorage, Storage
from plait.pserver._spec import Spec
from plait.pserver._wire import Message, field


class Snapshots:
    """Those that one session holds, in sets that its client names by tokens."""

    def __init__(self) -> None:
        self._sets: dict[str, dict[tuple[str, int], _DenseSnapshot | _SparseSnapshot]] = {}

    def take(self, token: str, tables: list[Storage]) -> None:
        self.release(token)
        taken = self._sets[token] = {}
        for table in tables:
            taken[table.spec.name, table.part] = (
                _SparseSnapshot(table)
                if isinstance(table, SparseStorage)
                else _DenseSnapshot(table)
            )

    def read(self, message: Message, limit: int) -> Array:
        """Some of one part's ids, or else of its weights."""
        key = field(message, "name", str), field(message, "part", int)
        if (snapshot := self._sets.get(field(message, "token", str), {}).get(key)) is None:
            raise ProtocolError(f"[export] expected a snapshot that has {key[0]!r}")
        first, count = field(message, "first", int), field(message, "count", int)
        ids = snapshot.ids if message.get("ids") and isinstance(snapshot, _SparseSnapshot) else None
        row_bytes = 4 * snapshot.table.spec.width if ids is None else 8
        if min(first, count) < 0 or count * row_bytes > limit:
            raise ValueError(f"[export] expected at most max_frame={limit:,} bytes at a time")
        wanted = slice(first, first + count)
        return snapshot.rows(wanted) if ids is None else ids[wanted]

    def release(self, token: str) -> None:
        for snapshot in self._sets.pop(token, {}).values():
            if isinstance(snapshot, _SparseSnapshot):
                snapshot.table.watchers.remove(snapshot.keep)

    def close(self) -> None:
        for token in list(self._sets):
            self.release(token)


class _DenseSnapshot:
    """The table copies its weights when they next change."""

    def __init__(self, table: Storage) -> None:
        self.table, self._weights = table, table.read(None)

    def rows(self, wanted: slice) -> Array:
        return self._weights[wanted]


class _SparseSnapshot:
    """It keeps the old weights of just the rows that have changed since."""

    def __init__(self, table: SparseStorage) -> None:
        self.table, self.ids = table, table.ids()
        spec = Spec(table.spec.name, True, table.spec.shape, "sgd", {})
        self._old: SparseStorage | None = SparseStorage(spec, 0, 1)
        table.watchers.append(self.keep)

    def rows(self, wanted: slice) -> Array:
        if self._old is None:
            raise MemoryError("It could not keep the rows that changed during an export")
        ids = self.ids[wanted]
        rows, changed = self.table.read(ids), self._old.stores(ids)
        rows[changed] = self._old.read(ids[changed])
        return rows

    def keep(self, ids: Array | None) -> None:
        assert ids is not None
        table, old = self.table, self._old
        if old is None:
            return
        try:
            if table.spec.max_rows is not None:  # Only these can be evicted to make room.
                ids = np.concatenate([ids, table.ids(most=len(ids))])
            ids = ids[table.stores(ids) & ~old.stores(ids)]
            old.assign(ids, table.read(ids))
        except MemoryError:  # Then the export fails, and not the training.
            self._old = None

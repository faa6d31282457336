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
        self._sets: dict[str, dict[tuple[str, int], _Snapshot]] = {}

    def take(self, token: str, tables: list[Storage]) -> None:
        self.release(token)
        taken = self._sets[token] = {}
        for table in tables:
            kind = _SparseSnapshot if table.spec.sparse else _Snapshot
            taken[table.spec.name, table.part] = kind(table)

    def read(self, message: Message, limit: int) -> Array:
        """Some of one part's ids, or else of its weights."""
        key = field(message, "name", str), field(message, "part", int)
        if (snapshot := self._sets.get(field(message, "token", str), {}).get(key)) is None:
            raise ProtocolError(f"[export] expected a snapshot that has {key[0]!r}")
        first, count = field(message, "first", int), field(message, "count", int)
        wanted, ids_only = slice(first, first + count), message.get("ids")
        if first < 0 or not 0 <= count * (8 if ids_only else 4 * snapshot.width) <= limit:
            raise ValueError(f"[export] expected at most max_frame={limit:,} bytes at a time")
        return snapshot.ids[wanted] if ids_only else snapshot.rows(wanted)

    def release(self, token: str) -> None:
        for snapshot in self._sets.pop(token, {}).values():
            snapshot.close()

    def close(self) -> None:
        for token in list(self._sets):
            self.release(token)


class _Snapshot:
    """Of a dense block, which is copied when it next changes."""

    def __init__(self, table: Storage) -> None:
        self.ids, self.width, self._table = table.ids(), table.spec.width, table
        self._begin()

    def rows(self, wanted: slice) -> Array:
        return self._weights[wanted]

    def close(self) -> None:
        pass

    def _begin(self) -> None:
        self._weights = self._table.read(None)


class _SparseSnapshot(_Snapshot):
    """It keeps the old weights of just the rows that have changed since."""

    _table: SparseStorage

    def rows(self, wanted: slice) -> Array:
        if self._old is None:
            raise MemoryError("It could not keep the rows that changed during an export")
        ids = self.ids[wanted]
        rows, changed = self._table.read(ids), self._old.stores(ids)
        rows[changed] = self._old.read(ids[changed])
        return rows

    def close(self) -> None:
        self._table.watchers.remove(self._keep)

    def _begin(self) -> None:
        spec = Spec(self._table.spec.name, True, (self.width,), "sgd", {})
        self._old: SparseStorage | None = SparseStorage(spec, 0, 1)
        self._table.watchers.append(self._keep)

    def _keep(self, ids: Array | None) -> None:
        assert ids is not None
        table, old = self._table, self._old
        if old is None:
            return
        try:
            if table.spec.max_rows is not None:  # Only these can be evicted to make room.
                ids = np.concatenate([ids, table.ids(most=len(ids))])
            ids = ids[table.stores(ids) & ~old.stores(ids)]
            old.assign(ids, table.read(ids))
        except MemoryError:  # Then the export fails, and not the training.
            self._old = None

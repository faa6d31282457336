"""A client's view of a table: it checks arrays, and cuts them into its parts."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import numpy as np

from plait._base import Array, as_array, describe, real_number
from plait.io.internal import ArrayFile, open_arrays
from plait.nn.internal import KeptElsewhere
from plait.pserver._client.caller import Caller, Round
from plait.pserver._client.importing import (
    IDS_SUFFIX,
    ROWS_SUFFIX,
    check_file,
    check_room,
    count_by_part,
    pieces_of,
)
from plait.pserver._client.rounds import Change, Handle, Part, Pull
from plait.pserver._client.snapshots import Snapshot, rows_per_piece, with_snapshot
from plait.pserver._errors import dropped, non_finite_weights
from plait.pserver._keys import PathLike
from plait.pserver._spec import Spec, owners
from plait.pserver._wire import ASSIGN, DELETE, DROP, WHOLE, Picked

_FLOAT32 = np.dtype(np.float32)
_T = TypeVar("_T")
_Table = TypeVar("_Table", bound="Table")


class Table(Handle, KeptElsewhere):
    """What dense and sparse tables share."""

    def __init__(self, client: Caller, spec: Spec, shards: int) -> None:
        super().__init__(spec)
        self._own_client, self._shards = client, shards

    @property
    def _client(self) -> Caller:
        if self._is_dropped:
            raise dropped(self.name)
        return self._own_client

    @property
    def name(self) -> str:
        """The name that it was declared by."""
        return self._spec.name

    @property
    def lr(self) -> float:
        """The learning rate, which you can set. A sync round uses the lowest rank's."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        if (value := real_number("pserver", "lr", value)) != self._lr:
            self._client._check_trainer("lr")
            self._lr = value
            self._client._retuned.add(self)

    @property
    def weight_decay(self) -> float:
        """You can set it as you can `lr`, but a checkpoint does not restore it."""
        return self._weight_decay

    @weight_decay.setter
    def weight_decay(self, value: float) -> None:
        self._weight_decay = real_number("pserver", "weight_decay", value)

    def load(self, path: PathLike, name: str | None = None) -> None:
        """Assign the rows in a safetensors file, a piece at a time.

        Args:
            path: A file from `plait.pserver.export`, or any other that holds a suitable array.
                For a sparse table, the rows of a plain matrix get the ids 0, 1, 2 and so on.
            name: Of the table or the array in the file. By default it is this table's.
        """
        name = self.name if name is None else name
        with open_arrays(path) as file:
            check_file(file, name, self._client, self._spec)
            self._load(file, name)

    def drop(self) -> None:
        """Remove the table from the servers, for all clients. Its name can be declared anew."""
        nothing = Part(0, [np.zeros(0, np.int64)])
        self._client._edit(Change(self, DROP, [nothing] * self._shards))
        self._client._forget(self)

    def __repr__(self) -> str:
        return f"<table {self.name!r}: {self._spec}>"

    def _exchange(self, change: Change | None, pull: Pull | None) -> Any:
        client = self._client
        push = None if change is None else client._step_of([change])
        return client._run(Round(push, [] if pull is None else [pull])).get(self)

    def _gradient(self, gradient: Any) -> Change:
        decay = self._weight_decay
        is_declared = decay == self._spec.rule.weight_decay
        return Change(self, self._lr, self._split(gradient), None if is_declared else decay)

    def _load(self, file: ArrayFile, name: str) -> None:
        for ids, rows in pieces_of(file, name, self._client, self._spec):
            self._assign_rows(ids, rows)

    def _assign_in_pieces(self, ids: Array, rows: Array) -> None:
        length = rows_per_piece(self._client, self._spec)
        for first in range(0, len(ids), length):
            self._assign_rows(ids[first : first + length], rows[first : first + length])

    @staticmethod
    def _read_together(tables: "Sequence[Table]") -> list[dict[str, Array]]:
        found: dict[Table, dict[str, Array]] = {}
        for client in dict.fromkeys(table._client for table in tables):
            own = [table for table in tables if table._client is client]
            found |= _at_one_moment(own, lambda table, snapshot: table._stored_in(snapshot))
        return [found[table] for table in tables]

    def _rows_in(self, snapshot: Snapshot) -> Array:
        return np.concatenate([np.zeros((0, self._spec.width), "f"), *snapshot.pieces(self._spec)])

    def _checked_weights(self, given: Any, shape: tuple[int, ...]) -> Array:
        self._client._check_trainer("load")
        weights = self._values("load", given, shape)
        if not np.isfinite(weights).all():
            raise non_finite_weights("load", self.name)
        return weights

    def _assign(self, weights: Any) -> None:
        self._client._edit(Change(self, ASSIGN, self._split(weights, "assign")))

    def _stored_in(self, snapshot: Snapshot) -> dict[str, Array]:
        raise NotImplementedError

    def _split(self, gradient: Any, owner: str = "push") -> list[Part]:
        raise NotImplementedError

    def _assign_rows(self, ids: Array, rows: Array) -> None:
        raise NotImplementedError

    def _plan(self, wanted: Any) -> Pull:
        raise NotImplementedError

    def _values(self, owner: str, given: Any, shape: tuple[int, ...]) -> Array:
        is_ready = (
            type(given) is np.ndarray and given.dtype is _FLOAT32 and given.flags.c_contiguous
        )
        values: Array = given if is_ready else as_array(owner, given, np.float32)
        if values.shape == (0,) and 0 in shape:  # An empty list has no width.
            return values.reshape(shape)
        if values.shape != shape:
            what = "a gradient" if owner == "push" else "values"
            raise ValueError(
                f"[{owner}] expected {what} of shape {shape} for table {self.name!r}, "
                f"got {values.shape}"
            )
        return values

    def _rows(self, owner: str, pair: Any, row_shape: tuple[int, ...]) -> tuple[Array, Array]:
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise TypeError(
                f"[push] expected (ids, gradients) for table {self.name!r}, got {describe(pair)}"
            )
        ids = as_ids(owner, pair[0])
        values = self._values(owner, pair[1], ids.shape + row_shape)
        return ids.reshape(-1), values.reshape(ids.size, self._spec.width)


class RowGradient(NamedTuple):
    """A dense table's gradient in some rows. The rule leaves the other rows as they are."""

    rows: Array
    values: Array


class DenseTable(Table):
    """An array of a fixed shape, in blocks over the shards. `Client.dense` makes one."""

    _stored_suffixes = ("",)

    def __init__(self, client: Caller, spec: Spec, shards: int) -> None:
        super().__init__(client, spec, shards)
        self._blocks = [spec.block(shard, shards) for shard in range(shards)]
        self._matrix = (spec.rows, spec.width)
        self._whole = [Part(WHOLE, [])] * shards
        self._parameter: object = None  # The one that an `Optimizer` keeps in it.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its weights, and of a gradient."""
        return self._spec.shape

    def push(self, gradient: Any) -> None:
        """Hand the shards a gradient, without waiting for the other trainers' gradients."""
        self._exchange(self._gradient(gradient), None)

    def pull(self) -> Array:
        """The weights, with all of this trainer's pushes in them."""
        weights: Array = self._exchange(None, self._plan(None))
        return weights

    def push_pull(self, gradient: Any) -> Array:
        """`push` and then `pull`, in one round."""
        weights: Array = self._exchange(self._gradient(gradient), self._plan(None))
        return weights

    def assign(self, weights: Any) -> None:
        """Replace the weights. This is not a step, and it leaves the optimizer's state."""
        self._assign(weights)

    def _stored_in(self, snapshot: Snapshot) -> dict[str, Array]:
        return {"": self._rows_in(snapshot).reshape(self.shape)}

    def _prepare_load(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        rows = self._checked_weights(arrays[""], self.shape).reshape(self._matrix)
        return lambda: self._assign_in_pieces(np.arange(len(rows)), rows)

    def _assign_rows(self, ids: Array, rows: Array) -> None:
        self._assign(RowGradient(ids, rows.reshape(len(ids), *self.shape[1:])))

    def _cut(self, array: Array) -> list[Array]:
        matrix = array.reshape(self._matrix)
        return [matrix] if self._shards == 1 else [matrix[block] for block in self._blocks]

    def _split(self, gradient: Any, owner: str = "push") -> list[Part]:
        if not isinstance(gradient, RowGradient):
            values = self._values(owner, gradient, self._spec.shape)
            return [Part(WHOLE, [block]) for block in self._cut(values)]
        rows, values = self._rows(owner, gradient, self.shape[1:])
        shares = [np.flatnonzero((rows >= b.start) & (rows < b.stop)) for b in self._blocks]
        return [_part(share, rows, values) for share in shares]

    def _plan(self, wanted: Any) -> Pull:
        if wanted is not None:
            raise TypeError(f"[pull] expected None for a dense table, got {describe(wanted)}")
        weights = np.empty(self._spec.shape, _FLOAT32)
        return Pull(self, self._whole.copy(), [*self._cut(weights)], weights)


class SparseTable(Table):
    """Rows by any int64 id, each made when it is first used. `Client.sparse` makes one."""

    _stored_suffixes = (IDS_SUFFIX, ROWS_SUFFIX)

    @property
    def width(self) -> int:
        """The number of floats in a row."""
        return self._spec.width

    def push(self, ids: Any, gradients: Any) -> None:
        """Hand the shards a gradient for each id. Those of a repeated id are added up."""
        self._exchange(self._gradient((ids, gradients)), None)

    def pull(self, ids: Any) -> Array:
        """The rows, in the shape of `ids` with the width after it."""
        rows: Array = self._exchange(None, self._plan(ids))
        return rows

    def push_pull(self, ids: Any, gradients: Any, next_ids: Any) -> Array:
        """`push`, and then `pull` of `next_ids`, in one round."""
        rows: Array = self._exchange(self._gradient((ids, gradients)), self._plan(next_ids))
        return rows

    def ids(self) -> Array:
        """The ids of the rows that the servers store, in ascending order."""
        ids = _at_one_moment([self], SparseTable._ids_in)[self]
        ids.sort()
        return ids

    def assign(self, ids: Any, rows: Any) -> None:
        """Set these rows. This is not a step, and it leaves the optimizer's state.

        If an id is repeated, its last row counts.
        """
        self._assign((ids, rows))

    def delete(self, ids: Any) -> None:
        """Forget these rows and their optimizer's state, so that they start anew if used again."""
        flat = as_ids("delete", list(ids) if isinstance(ids, Set) else ids).reshape(-1)
        parts = [Part(len(share), [flat[share]]) for share in self._shares(flat)]
        self._client._edit(Change(self, DELETE, parts))

    def _stored_in(self, snapshot: Snapshot) -> dict[str, Array]:
        return {IDS_SUFFIX: self._ids_in(snapshot), ROWS_SUFFIX: self._rows_in(snapshot)}

    def _ids_in(self, snapshot: Snapshot) -> Array:
        return np.concatenate([np.zeros(0, np.int64), *snapshot.pieces(self._spec, ids_only=True)])

    def _prepare_load(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        ids = as_ids("load", arrays[IDS_SUFFIX]).reshape(-1)
        rows = self._checked_weights(arrays[ROWS_SUFFIX], (len(ids), self.width))
        check_room(self._spec, count_by_part(ids, self._shards), "the saved model")

        def load() -> None:
            others = np.setdiff1d(self.ids(), ids)
            for first in range(0, len(others), length := rows_per_piece(self._client, self._spec)):
                self.delete(others[first : first + length])
            self._assign_in_pieces(ids, rows)

        return load

    def _assign_rows(self, ids: Array, rows: Array) -> None:
        self._assign((ids, rows))

    def _shares(self, ids: Array) -> list[Array]:
        owner = owners(ids, self._shards)
        return [(owner == shard).nonzero()[0] for shard in range(self._shards)]

    def _split(self, gradient: Any, owner: str = "push") -> list[Part]:
        ids, values = self._rows(owner, gradient, self._spec.shape)
        if self._shards == 1:
            return [Part(len(ids), [ids, values])]
        return [_part(share, ids, values) for share in self._shares(ids)]

    def _plan(self, wanted: Any) -> Pull:
        shaped = as_ids("pull", wanted)
        ids, result = shaped.reshape(-1), np.empty((*shaped.shape, self.width), np.float32)
        rows = result.reshape(-1, self.width)
        if self._shards == 1:
            return Pull(self, [Part(len(ids), [ids])], [rows], result)
        shares = self._shares(ids)
        parts = [Part(len(share), [ids[share]]) for share in shares]
        return Pull(self, parts, [Picked(rows, share) for share in shares], result)


def _at_one_moment(
    tables: Sequence[_Table], read: Callable[[_Table, Snapshot], _T]
) -> dict[_Table, _T]:
    """They must be one client's."""

    def read_all(snapshot: Snapshot) -> dict[_Table, _T]:
        for table in tables:
            if snapshot.drops.get(table.name) != table._drops:
                raise dropped(table.name)
        return {table: read(table, snapshot) for table in tables}

    return with_snapshot(tables[0]._client, [table.name for table in tables], read_all)


def _part(share: Array, ids: Array, values: Array) -> Part:
    return Part(len(share), [ids[share], Picked(values, share)])


def as_ids(owner: str, given: Any) -> Array:
    ids = as_array(owner, given)
    if ids.dtype != np.int64 and ids.size:
        raise TypeError(f"[{owner}] expected ids that are int64, got {describe(given)}")
    return ids.astype(np.int64, copy=False)

"""An embedding whose rows are on the parameter servers, if the job has any."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from plait import _core, nn, pserver
from plait._base import Array, as_array, commit, describe, whole_number
from plait.cluster._training.servers import has_servers
from plait.cluster._training.weights import Transient
from plait.engine import Gradients, Graph, Parameter, Tensor, tensor
from plait.engine.internal import Entry, TensorLike, graph_for
from plait.nn.internal import KeptElsewhere
from plait.ops import custom_op
from plait.pserver.internal import SparseStorage, Spec, check_name

_PAGE_ROWS = 1024
_MOST_ELEMENTS = 2**32 - 1  # Of a tensor.
_ONLY_BY_TRAINING = "[Embedding] rows on the servers change only by training"


class Embedding(nn.Embedding):
    """An `nn.Embedding` that may be too large for one host.

    Under `plait run --servers` its rows are on the servers, and a graph fetches all that it uses in
    one request. Anywhere else it is an ordinary table with the same initial rows.

    Args:
        name: Must be unique in the job. The initial rows depend on this, and not on `plait.seed`.
    """

    def __new__(cls, *arguments: object, **options: object) -> Self:
        remote = cls is Embedding and has_servers() and (arguments or options)
        return object.__new__(_RemoteEmbedding if remote else cls)  # type: ignore[return-value]

    def __init__(self, count: int, width: int, *, name: str) -> None:
        count, spec = _checked(count, width, name)
        if count * width > _MOST_ELEMENTS:
            raise ValueError(
                f"[Embedding] expected up to {_MOST_ELEMENTS:,} weights in a table on one host, "
                f"got {count * width:,}; `plait run --servers 1` keeps it on servers"
            )
        self.weight = Parameter(_initial_rows(count, spec))


class RemoteRows(pserver.Rows, KeptElsewhere):
    """A placeholder for a remote table among a model's parameters. It has no rows itself."""

    count: int
    spec: Spec
    _whole: "WholeTable | None" = None
    _stored_suffixes = ("",)

    def __new__(cls, count: int, spec: Spec) -> Self:
        rows = Parameter.__new__(cls, np.zeros((0, spec.width)))
        rows.count, rows.spec = count, spec
        return rows

    def pull(self, ids: Array) -> Array:
        if not hasattr(self, "table"):
            raise RuntimeError(
                f"[Embedding] the rows of {self.spec.name!r} are on the servers, so its optimizer "
                "must first go through plait.distribute(optimizer, via='pserver')"
            )
        return self.table.pull(ids)

    def whole(self) -> "WholeTable":
        if (whole := self._whole) is None:
            whole = WholeTable(self._all_rows())
            whole.owner, whole.ids, self._whole = self, np.arange(self.count), whole
        return whole

    def refresh(self) -> None:
        """Bring the whole copy up to date, or free it if nothing else holds it."""
        if self._whole is None:
            return
        reference, self._whole = weakref.ref(self._whole), None
        self._whole = whole = reference()
        if whole is not None:
            if _core.take_activity([whole])[0][0]:
                raise TypeError(_ONLY_BY_TRAINING)
            commit([(_core.assign, [whole], [self._all_rows()]), (_core.take_activity, [whole])])

    @staticmethod
    def _read_together(tables: "Sequence[RemoteRows]") -> list[dict[str, Array]]:
        whole = {rows: rows._untrained_rows() for rows in tables}
        served = [rows for rows in tables if hasattr(rows, "table")]
        stored = pserver.SparseTable._read_together([rows.table for rows in served])
        for rows, (ids, values) in zip(served, map(dict.values, stored), strict=True):
            whole[rows][ids] = values
        return [{"": whole[rows]} for rows in tables]

    def _prepare_load(self, arrays: Mapping[str, Array]) -> NoReturn:
        raise TypeError(_ONLY_BY_TRAINING)

    def _untrained_rows(self) -> Array:
        self._check_fits()
        return _initial_rows(self.count, self.spec)

    def _check_fits(self) -> None:
        if self.count * self.spec.width > _MOST_ELEMENTS:
            raise ValueError(
                f"[Embedding] the table {self.spec.name!r} is too large to copy from the "
                "servers; `plait run --server-checkpoints FOLDER` saves it, and "
                "`plait pserver export FOLDER FILE` writes it out"
            )

    def _all_rows(self) -> Array:
        if not hasattr(self, "table"):
            return self._untrained_rows()
        self._check_fits()
        pieces = np.array_split(np.arange(self.count), 1 + self.count * self.spec.width // 2**24)
        return np.concatenate([self.table.pull(ids) for ids in pieces])

    def collect(self, gradients: Gradients) -> Entry | None:
        """The gradients of all its uses, added up by row. `ids` becomes those rows' ids."""
        ids, values = [], []
        for page, entry in gradients._entries.items():
            if isinstance(page, _Page) and page.owner is self:
                ids.append(page.ids if entry.rows is None else page.ids[entry.rows._read()])
                values.append(entry.values._read())
        if not ids:
            return None
        gradient = np.concatenate(values)
        self.ids, first, places = np.unique(
            np.concatenate(ids), return_index=True, return_inverse=True
        )
        total = gradient.take(first, axis=0)
        repeated = np.flatnonzero(first[places] != np.arange(len(places)))
        np.add.at(total, places[repeated], gradient[repeated])  # It is slow, so it gets few rows.
        return Entry.of(np.arange(len(total)), total)


class _Page(Transient):
    """Rows of zeros that collect gradients. Each looked-up vector has one of them added to it."""

    owner: RemoteRows
    ids: Array
    used = 0


class WholeTable(_Page):
    """A copy of all the rows, as for a tied output layer. Its gradient goes to the servers too."""

    _has_module = True  # It stands for the table of an embedding.

    @property
    def requires_grad(self) -> bool:
        return self.owner.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.owner.requires_grad = value

    def assign(self, data: TensorLike) -> NoReturn:
        raise TypeError(_ONLY_BY_TRAINING)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.numpy(),), {"requires_grad": self.requires_grad}


class _Lookups:
    """One graph's use of one table. The first lookup to be computed fetches the rows of all."""

    def __init__(self, rows: RemoteRows) -> None:
        self._rows, self._width = rows, rows.spec.width
        self._page: _Page | None = None
        self._wanted: list[Array] = []
        # The client raises this once, but the core runs a failed batch's operations again.
        self._restored: pserver.RestoredError | None = None
        self._ids = np.zeros(0, np.int64)  # Those fetched so far, in ascending order.
        self._fetched = np.zeros((0, self._width), np.float32)
        # The placeholder is an operand so that the optimizer finds a parameter of its own.
        self._fetch = custom_op(
            lambda ids, rows: self._vectors(ids),
            lambda gradient, output, ids, rows: (None, np.zeros_like(rows)),
            shape=lambda ids, rows: (*ids, rows[1]),
            name="Embedding",
        )

    def record(self, ids: Array) -> Tensor:
        page = self._page
        if page is None or page.used + ids.size > len(page.ids):
            page = self._page = _Page(np.zeros((max(ids.size, _PAGE_ROWS), self._width), "f"))
            page.owner, page.ids = self._rows, np.zeros(len(page), np.int64)
            page.requires_grad = self._rows.requires_grad
        slots = np.arange(page.used, page.used + ids.size).reshape(ids.shape)
        page.ids[slots], page.used = ids, page.used + ids.size
        self._wanted.append(ids.ravel())
        return self._fetch(tensor(ids), self._rows) + page[tensor(slots)]

    def _vectors(self, ids: Array) -> Array:
        if self._restored:
            raise self._restored
        if self._wanted:
            wanted = np.sort(np.concatenate(self._wanted))  # It is far quicker than `np.unique`.
            wanted = wanted[np.diff(wanted, prepend=-1) != 0]
            try:
                self._fetch_rows(np.setdiff1d(wanted, self._ids, assume_unique=True))
            except pserver.RestoredError as error:
                self._restored = error
                raise
            self._wanted.clear()
        return self._fetched.take(np.searchsorted(self._ids, ids), axis=0)

    def _fetch_rows(self, ids: Array) -> None:
        if not len(self._ids):
            self._ids, self._fetched = ids, self._rows.pull(ids)
        elif len(ids):
            places = np.searchsorted(self._ids, ids)
            fetched = np.insert(self._fetched, places, self._rows.pull(ids), axis=0)
            self._ids, self._fetched = np.insert(self._ids, places, ids), fetched


class _RemoteEmbedding(Embedding):
    """`parameters()` finds the placeholder under the name `weight`."""

    def __init__(self, count: int, width: int, *, name: str) -> None:
        vars(self)["weight"] = self._rows = RemoteRows(*_checked(count, width, name))
        self._lookups: weakref.WeakKeyDictionary[Graph, _Lookups] = weakref.WeakKeyDictionary()

    def __call__(self, index: TensorLike) -> Tensor:
        ids, count = as_array("Embedding", index), self._rows.count
        if ids.size and ids.dtype != np.int64:
            raise TypeError(f"[Embedding] expected integers, got {describe(index)}")
        if (outside := ids[(ids < -count) | (ids >= count)]).size:
            raise IndexError(f"[Embedding] expected an index below {count}, got {outside[0]}")
        ids = np.asarray(ids.astype(np.int64) % count)
        graph = graph_for(index if isinstance(index, Tensor) else None)
        if graph is None:
            return tensor(self._rows.pull(ids))
        if graph._is_trace:  # `compile` then runs the function as plain Python.
            raise RuntimeError("[Embedding] a lookup of rows on the servers cannot be traced")
        if graph not in self._lookups:
            self._lookups[graph] = _Lookups(self._rows)
        with graph:
            return self._lookups[graph].record(ids)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as that of the best model so far, is an ordinary table of the same rows."""
        state = {k: v for k, v in vars(self).items() if k not in ("_rows", "_lookups")}
        return object.__new__, (Embedding,), state | {"weight": self.weight}

    @property  # type: ignore[override]
    def weight(self) -> Tensor:
        """The whole table. While anything holds it, it is fetched again after each step."""
        return self._rows.whole()

    @weight.setter
    def weight(self, values: object) -> NoReturn:
        raise TypeError(_ONLY_BY_TRAINING)


def _initial_rows(count: int, spec: Spec) -> Array:
    return SparseStorage(spec, 0, 1).read(np.arange(count))


def _checked(count: int, width: int, name: str) -> tuple[int, Spec]:
    check_name("Embedding", name)
    count = whole_number("Embedding", "a count", count, least=1)
    width = whole_number("Embedding", "a width", width, least=1)
    if count >= 2**63:
        raise ValueError(f"[Embedding] expected a count below 2**63, got {count}")
    return count, Spec(name, True, (width,), "sgd", {}, math.sqrt(3 / width))

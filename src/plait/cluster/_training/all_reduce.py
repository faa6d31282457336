"""Sums the gradients of all ranks. Every rank gets a result that is identical bit for bit."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plait import _core
from plait._base import Array
from plait.cluster._training.communicator import Communicator, split
from plait.engine import Gradients
from plait.engine.internal import Entry, dense, from_entries

_DENSE = -1  # Stands in for the number of rows, when a gradient is dense.


class _Table(NamedTuple):
    """A parameter with a sparse gradient, which covers only the rows that were looked up."""

    parameter: _core.Handle
    width: int
    ids: list[Array]  # The rows that each rank has a gradient for.
    union: Array

    @property
    def mostly_shared(self) -> bool:
        """Whether an all-reduce would send less than an all-gather.

        An all-reduce sends each distinct row twice, and an all-gather each rank's rows once.
        """
        return 2 * len(self.union) < sum(map(len, self.ids))


def all_reduce(comm: Communicator, parameters: Sequence[_core.Handle], own: Gradients) -> Gradients:
    """The result leaves out what no rank has a gradient for, so the optimizer skips that too."""
    layout = np.array([_layout(own._entries.get(p)) for p in parameters], np.int64)
    layouts = comm.gather_rows(layout.reshape(-1, 2))
    counts, widths = layouts[:, :, 0], layouts[:, :, 1].max(0)
    is_dense = (counts == _DENSE).any(0)
    dense_parameters = list(itertools.compress(parameters, is_dense))
    by_rows = ~is_dense & counts.any(0)
    sparse_parameters = list(itertools.compress(parameters, by_rows))
    tables = _gather_ids(comm, sparse_parameters, widths[by_rows], counts[:, by_rows], own)
    entries = _reduce_fused(comm, dense_parameters, [t for t in tables if t.mostly_shared], own)
    entries |= _gather_rows(comm, [t for t in tables if not t.mostly_shared], own)
    return from_entries(entries, own._graphs)


def _layout(entry: Entry | None) -> tuple[int, int]:
    if entry is None:
        return 0, 0
    return (_DENSE, 0) if entry.rows is None else (entry.rows._size, entry.values._shape[1])


def _gather_ids(
    comm: Communicator, parameters: list[_core.Handle], widths: Array, counts: Array, own: Gradients
) -> list[_Table]:
    entries = [own._entries.get(parameter) for parameter in parameters]
    mine = [entry.rows._read() for entry in entries if entry and entry.rows is not None]
    return [
        _Table(parameter, int(width), ids, np.unique(np.concatenate(ids)))
        for parameter, width, ids in zip(
            parameters, widths, _all_gather(comm, mine, counts, np.int64), strict=True
        )
    ]


def _reduce_fused(
    comm: Communicator, dense_parameters: list[_core.Handle], tables: list[_Table], own: Gradients
) -> dict[Any, Entry]:
    shapes = [p._shape for p in dense_parameters] + [(len(t.union), t.width) for t in tables]
    fused = np.empty(sum(map(math.prod, shapes)), np.float32)
    pieces = split(fused, [math.prod(shape) for shape in shapes])
    views = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    for parameter, view in zip(dense_parameters, views, strict=False):
        entry = own._entries.get(parameter)
        if entry and entry.rows is None:
            np.multiply(entry.values._read().reshape(view.shape), np.float32(own._scale), out=view)
        else:
            view[...] = dense(parameter, own)
    for table, view in zip(tables, views[len(dense_parameters) :], strict=True):
        view[:] = 0
        view[np.searchsorted(table.union, table.ids[comm.rank])] = _own_rows(table, own)
    comm.sum_in_place(fused)
    keys = [(p, None) for p in dense_parameters] + [(t.parameter, t.union) for t in tables]
    return {p: Entry.of(rows, view) for (p, rows), view in zip(keys, views, strict=True)}


def _gather_rows(comm: Communicator, tables: list[_Table], own: Gradients) -> dict[Any, Entry]:
    counts = np.array([[len(ids) * table.width for ids in table.ids] for table in tables]).T
    gathered = _all_gather(comm, [_own_rows(table, own) for table in tables], counts, np.float32)
    entries = {}
    for table, parts in zip(tables, gathered, strict=True):
        total = np.zeros((len(table.union), table.width), np.float32)
        for ids, values in zip(table.ids, parts, strict=True):
            total[np.searchsorted(table.union, ids)] += values.reshape(-1, table.width)
        entries[table.parameter] = Entry.of(table.union, total)
    return entries


def _own_rows(table: _Table, own: Gradients) -> Array:
    entry = own._entries.get(table.parameter)
    if entry is None:
        return np.zeros((0, table.width), np.float32)
    return np.asarray(entry.values._read() * np.float32(own._scale))


def _all_gather(
    comm: Communicator, mine: list[Array], counts: Array, dtype: type
) -> list[list[Array]]:
    """Gather all tables in one call. Takes `counts[rank, table]`, and returns `[table][rank]`."""
    if not counts.size:
        return []
    sent = np.concatenate([np.empty(0, dtype), *mine], axis=None)
    received = comm.concatenate(sent, counts.sum(1).tolist())
    pieces, tables = split(received, counts.ravel().tolist()), counts.shape[1]
    return [pieces[table::tables] for table in range(tables)]

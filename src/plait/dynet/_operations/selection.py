"""Picking elements, rows, columns and members of a batch."""

import itertools
from collections.abc import Sequence

import numpy as np

from plait import _core
from plait.dynet._expressions.arguments import as_index, core_axis, dim_of
from plait.dynet._expressions.composed import composed
from plait.dynet._expressions.errors import EmptyListError
from plait.dynet._expressions.expression import Expression, from_core, operation
from plait.dynet._expressions.graph import done_natively
from plait.dynet._expressions.layout import common_batch, move_axis, sliced
from plait.dynet._expressions.native import index_constant, shape_of, view
from plait.engine.internal import shortcut

_pick = operation("column_pick", axis=-1, name="pick")
_take = operation("take", name="select").apply
_take_rows, _take_columns = (operation("take", axis=axis, name="select") for axis in (-1, -2))


@shortcut(_pick, 2)
def pick(e: Expression, index: int = 0, dim: int = 0) -> Expression:
    """One position along an axis, which is dropped."""
    if not dim:
        return _pick(e, as_index("pick", index))
    shape = shape_of("pick", e)
    return _pick.apply(
        (e, as_index("pick", index)), axis=core_axis("pick", dim, shape) - len(shape)
    )


def pick_batch(e: Expression, indices: Sequence[int], dim: int = 0) -> Expression:
    """One position for each member of the batch."""
    shape = shape_of("pick_batch", e)
    axis = core_axis("pick_batch", dim, shape)
    stride = shape[axis] if shape[0] > 1 else 0
    return _pick_each(e, index_constant("pick_batch", indices, shape[axis], stride), axis)


@composed
def _pick_each(e: Expression, positions: Expression, axis: int) -> Expression:
    """The positions count along the axis through the whole batch. One serves every member."""
    shape = e._shape
    if common_batch("pick_batch", shape[0], positions._size) > positions._size:
        positions = positions + from_core(shape[axis] * np.arange(shape[0]))
    rest = shape[1:axis] + shape[axis + 1 :] or (1,)
    return _take((view(move_axis(e, axis, 1), shape[0] * shape[axis], *rest), positions), axis=0)


@composed
def pick_range(x: Expression, s: int, e: int, d: int = 0) -> Expression:
    shape = shape_of("pick_range", x)
    skipped = len(shape) - 1 - core_axis("pick_range", d, shape)
    bounds = as_index("pick_range", s), as_index("pick_range", e)
    return sliced("pick_range", x, [slice(None)] * skipped + [slice(*bounds)])


def pickrange(x: Expression, s: int, e: int) -> Expression:
    return pick_range(x, s, e)


@composed
def strided_select(
    x: Expression, strides: Sequence[int], range_from: Sequence[int], range_to: Sequence[int]
) -> Expression:
    """Each list may stop early, or go on past the last axis to the batch."""
    bounds = itertools.zip_longest(range_from, range_to, strides)
    return sliced("strided_select", x, [slice(*each) for each in bounds])


@done_natively(_core.read_indices, 3)
def _positions(owner: str, given: Sequence[int], length: int) -> Expression:
    try:
        return index_constant(owner, given, length)
    except EmptyListError:
        return from_core(np.zeros(0, np.int64))


def select_rows(x: Expression, rs: Sequence[int]) -> Expression:
    return _take_rows(x, _positions("select_rows", rs, shape_of("select_rows", x)[-1]))


def select_cols(x: Expression, cs: Sequence[int]) -> Expression:
    if len(shape := shape_of("select_cols", x)) != 3:
        raise ValueError(f"[select_cols] expected a matrix, got {dim_of(shape)}")
    return _take_columns(x, _positions("select_cols", cs, shape[1]))


@composed
def pick_batch_elem(x: Expression, v: int) -> Expression:
    shape = shape_of("pick_batch_elem", x)
    return view(_take((x, as_index("pick_batch_elem", v)), axis=-len(shape)), 1, *shape[1:])


def pick_batch_elems(x: Expression, vs: Sequence[int]) -> Expression:
    shape = shape_of("pick_batch_elems", x)
    return _take((x, index_constant("pick_batch_elems", vs, shape[0])), axis=-len(shape))

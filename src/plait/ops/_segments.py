"""Combining the rows that share an id, such as the messages that reach one node of a graph."""

import numpy as np

from plait._base import FLOAT32, axis_number, whole_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_indices, as_tensor, operation
from plait.ops._arithmetic import exp, maximum, stop_gradient
from plait.ops._shapes import broadcast_to, concat, ones, pick_along_axis, zeros

_SUMS = {
    name: operation("segment_sum", name=name)
    for name in ("segment_sum", "segment_mean", "scatter_add")
}
_ARGMAXES = {
    name: operation("segment_argmax", name=name) for name in ("segment_max", "segment_softmax")
}


def segment_sum(rows: TensorLike, ids: TensorLike, count: int) -> Tensor:
    """`count` rows, each the sum of the `rows` whose entry in `ids` is its number.

    A number that no row has gets zeros. With the ends of a graph's edges as `ids`, this adds up
    the messages that each node receives.
    """
    return _sum("segment_sum", rows, ids, count)


def segment_mean(rows: TensorLike, ids: TensorLike, count: int) -> Tensor:
    """As `segment_sum`, but the average. A number that no row has gets zeros."""
    rows, ids = as_tensor("segment_mean", rows), as_indices("segment_mean", ids)
    # A sum of integers could wrap around.
    sums = _sum("segment_mean", rows if rows._dtype == FLOAT32 else rows.astype(float), ids, count)
    sizes = _sum("segment_mean", ones(ids.shape + (1,) * (sums.ndim - 1)), ids, count)
    return sums / maximum(sizes, 1.0)


def segment_max(rows: TensorLike, ids: TensorLike, count: int) -> Tensor:
    """As `segment_sum`, but the largest of each column. A number that no row has gets zeros.

    On a tie, the gradient goes to the first row.
    """
    return _max("segment_max", as_tensor("segment_max", rows), ids, count)


def segment_softmax(rows: TensorLike, ids: TensorLike, count: int) -> Tensor:
    """The softmax of each column, among the rows that share an id. It has the shape of `rows`.

    With a score for each edge of a graph, this gives each node's attention to its neighbours.
    """
    rows, ids = as_tensor("segment_softmax", rows), as_indices("segment_softmax", ids)
    weights = exp(rows - _max("segment_softmax", stop_gradient(rows), ids, count)[ids])
    return weights / segment_sum(weights, ids, count)[ids]


def scatter_add(x: TensorLike, indices: TensorLike, values: TensorLike, axis: int = 0) -> Tensor:
    """`x`, with `values` added to the entries that `take(x, indices, axis)` picks.

    An entry that is picked twice gets both values, as with `np.add.at` and PyTorch's `index_add`.
    An index cannot be negative.
    """
    x, indices = as_tensor("scatter_add", x), as_indices("scatter_add", indices)
    values, axis = as_tensor("scatter_add", values), axis_number("scatter_add", axis, x.shape)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    picked = before + indices.shape + after
    try:
        values = values if values.shape == picked else broadcast_to(values, picked)
    except ValueError:
        raise ValueError(
            f"[scatter_add] expected values that broadcast to {picked}, got shape {values.shape}"
        ) from None
    if axis == 0 and indices.ndim == 1:
        return x + _sum("scatter_add", values, indices, len(x))
    order = [axis, *range(axis), *range(axis + 1, x.ndim)]
    rows = values.reshape(*before, indices.size, *after).transpose(order)
    sums = _sum("scatter_add", rows, indices.reshape(-1), x.shape[axis])
    return x + sums.transpose(np.argsort(order).tolist())


def _sum(owner: str, rows: TensorLike, ids: TensorLike, count: int) -> Tensor:
    count = whole_number(owner, "a number of segments", count, least=0)
    return _SUMS[owner].apply((rows, as_indices(owner, ids)), count=count)


def _max(owner: str, rows: Tensor, ids: TensorLike, count: int) -> Tensor:
    count = whole_number(owner, "a number of segments", count, least=0)
    winners = _ARGMAXES[owner].apply((rows, as_indices(owner, ids)), count=count)
    # An empty segment's winner is the row after the last.
    return pick_along_axis(concat([rows, zeros((1, *rows.shape[1:]), rows.dtype)]), winners, 0)

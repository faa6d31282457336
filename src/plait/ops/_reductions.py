"""Reductions, over all elements unless `axis` is given."""

from plait._base import whole_number
from plait.engine import Tensor
from plait.engine.internal import Axes, TensorLike, as_indices, as_tensor, operation

_segment_sum = operation("segment_sum")


def sum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum. Of bools, it is a count."""
    return as_tensor("sum", x).sum(axis, keepdims)


def mean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The average."""
    return as_tensor("mean", x).mean(axis, keepdims)


def max(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element. On a tie, the gradient goes to the first."""
    return as_tensor("max", x).max(axis, keepdims)


def min(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element. On a tie, the gradient goes to the first."""
    return as_tensor("min", x).min(axis, keepdims)


def argmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first largest element is, as an int64 tensor that can index without a read."""
    return as_tensor("argmax", x).argmax(axis, keepdims)


def argmin(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first smallest element is."""
    return as_tensor("argmin", x).argmin(axis, keepdims)


def segment_sum(rows: TensorLike, ids: TensorLike, count: int) -> Tensor:
    """`count` rows, each the sum of the `rows` whose entry in `ids` is its number.

    A number that no row has gets zeros. With the ends of a graph's edges as `ids`, this adds up
    the messages that each node receives.
    """
    count = whole_number("segment_sum", "a number of segments", count, least=0)
    return _segment_sum.apply((rows, as_indices("segment_sum", ids)), count=count)

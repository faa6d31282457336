"""Sorting, and running sums. NaN sorts as the largest number, and ties keep their order."""

from typing import NamedTuple

from plait._base import axis_number, whole_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_tensor, operation
from plait.ops._shapes import pick_along_axis

_argsort, _topk = operation("argsort"), operation("argsort", name="topk")


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def argsort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The positions that would sort `x` along an axis, or all of it if `axis` is None.

    The sort is stable, and takes NaN for the largest number.
    """
    x, axis = _with_axis("argsort", x, axis)
    return _argsort.apply((x,), axis=axis, count=x.shape[axis], descending=bool(descending))


def sort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The elements in the order of `argsort`. Each keeps its gradient."""
    x, axis = _with_axis("sort", x, axis)
    return pick_along_axis(x, argsort(x, axis, descending=descending), axis)


def topk(x: TensorLike, k: int, axis: int | None = -1, *, largest: bool = True) -> TopK:
    """The `values` and `indices` of the `k` largest elements along an axis, the largest first.

    With `largest=False` they are the smallest, the smallest first. On a tie, the earlier one wins.
    """
    (x, axis), k = _with_axis("topk", x, axis), whole_number("topk", "a count", k)
    indices = _topk.apply((x,), axis=axis, count=k, descending=bool(largest))
    return TopK(pick_along_axis(x, indices, axis), indices)


def cumsum(x: TensorLike, axis: int | None = None) -> Tensor:
    """The running sums along an axis, or else of all elements as one vector."""
    return as_tensor("cumsum", x).cumsum(axis)


def _with_axis(owner: str, x: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    x = as_tensor(owner, x)
    return (x.reshape(-1), 0) if axis is None else (x, axis_number(owner, axis, x.shape))

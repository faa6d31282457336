"""Reductions, over all elements unless `axis` is given."""

from plait.engine import Tensor
from plait.engine.internal import Axes, TensorLike, as_tensor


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


def var(x: TensorLike, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    """The variance: the sum of the squared deviations, over their number less `ddof`.

    The default is NumPy's. PyTorch's is `ddof=1`.
    """
    return as_tensor("var", x).var(axis, keepdims, ddof=ddof)


def std(x: TensorLike, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    """The square root of `var`. Where it is zero, so is its gradient."""
    return as_tensor("std", x).std(axis, keepdims, ddof=ddof)


def any(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is true, or is not zero."""
    return as_tensor("any", x).any(axis, keepdims)


def all(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is true, or is not zero."""
    return as_tensor("all", x).all(axis, keepdims)

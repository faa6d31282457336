"""Softmax and its relatives. A score of minus infinity masks its class."""

from plait import _core
from plait._base import axis_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_indices, as_tensor, operation, shortcut

_softmax, _log_softmax = operation("softmax"), operation("log_softmax")
_logsumexp = operation("logsumexp", keep_axis=True)
_logsumexp_of_rows = operation("logsumexp")
_cross_entropy = operation("cross_entropy")


@shortcut(_softmax)
def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """Probabilities in proportion to `exp(x)`, along an axis."""
    return _along("softmax", _softmax, x, axis)


@shortcut(_log_softmax)
def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`log(softmax(x))`, without underflow."""
    return _along("log_softmax", _log_softmax, x, axis)


def logsumexp(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` without overflow, over all elements unless `axis` is given."""
    x = as_tensor("logsumexp", x)
    if axis is None:
        result = _logsumexp_of_rows(x if x.ndim == 1 else x.reshape(-1))
        return result.reshape((1,) * x.ndim) if keepdims else result
    axis = axis_number("logsumexp", axis, x.shape)
    result = _along("logsumexp", _logsumexp, x, axis)
    return result if keepdims else result.reshape(x.shape[:axis] + x.shape[axis + 1 :])


@shortcut(_cross_entropy, 2)
def cross_entropy(scores: TensorLike, label: TensorLike) -> Tensor:
    """`-log_softmax(scores)[label]`, in one kernel.

    A vector of scores gives one number. Rows of scores take a label each, and give a loss each.
    """
    if isinstance(label, list | tuple | range):
        label = as_indices("cross_entropy", label)
    return _cross_entropy(scores, label)


def _along(name: str, on_last_axis: "_core.Operation[Tensor]", x: TensorLike, axis: int) -> Tensor:
    if axis == -1:
        return on_last_axis(x)
    x = as_tensor(name, x)
    axis, order = axis_number(name, axis, x.shape), list(range(x.ndim))
    if axis == x.ndim - 1:
        return on_last_axis(x)
    order[axis], order[-1] = order[-1], order[axis]
    return on_last_axis(x.transpose(order)).transpose(order)

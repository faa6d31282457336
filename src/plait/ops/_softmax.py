"""Softmax and its relatives. A score of minus infinity masks its class."""

import functools
import math

from plait import _core
from plait._base import FLOAT32, axis_number, real_number, whole_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_indices, as_tensor, layout, operation, shortcut
from plait.ops._arithmetic import where

_softmax, _log_softmax = operation("softmax"), operation("log_softmax")
_logsumexp = operation("logsumexp", keep_axis=True)
_logsumexp_of_rows = operation("logsumexp")
_cross_entropy = operation("cross_entropy")
_weighted_surprise = operation("weighted_surprise", name="cross_entropy")
_binary_cross_entropy = operation("binary_cross_entropy")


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
def cross_entropy(
    scores: TensorLike,
    label: TensorLike,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
) -> Tensor:
    """`-log_softmax(scores)[label]`, in one kernel.

    A vector of scores gives one number. Rows of scores take a label each, and give a loss each.

    Args:
        label: Integers, or else soft targets: float probabilities in the shape of `scores`.
        label_smoothing: The share of the target that is spread evenly over the classes. Those
            that a score of minus infinity masks get none of it.
        ignore_index: A label whose rows have no loss and no gradient.
    """
    smoothing = real_number("cross_entropy", "label_smoothing", label_smoothing, 0, 1)
    scores = as_tensor("cross_entropy", scores)
    if type(label) is not int or ignore_index is not None:
        label = as_indices("cross_entropy", label)
    is_soft = isinstance(label, Tensor) and label._dtype == FLOAT32
    if ignore_index is not None and not is_soft:
        ignored = label == whole_number("cross_entropy", "an ignore_index", ignore_index)
        if ignored.shape == scores.shape[:-1]:
            # An ignored row may be masked in any class, or in all, and must still stay finite.
            scores = where(ignored[..., None], 0.0, scores)
        loss = cross_entropy(scores, where(ignored, 0, label), label_smoothing=smoothing)
        return where(ignored, 0.0, loss)
    if ignore_index is not None:
        raise TypeError("[cross_entropy] expected integer labels with ignore_index, got float32")
    loss = _soft_cross_entropy(scores, label) if is_soft else _cross_entropy(scores, label)
    if not smoothing:
        return loss
    allowed = scores != -math.inf
    evenly = -where(allowed, _log_softmax(scores), 0.0).sum(-1) / allowed.astype(float).sum(-1)
    return (1 - smoothing) * loss + smoothing * evenly


def _soft_cross_entropy(scores: Tensor, targets: TensorLike) -> Tensor:
    targets = as_tensor("cross_entropy", targets)
    if targets.shape != scores.shape or not scores.shape:
        raise TypeError(
            f"[cross_entropy] expected integer labels, got float32 of shape {targets.shape}; "
            f"soft targets need the scores' shape, {scores.shape}"
        )
    return _weighted_surprise(_log_softmax(scores), targets).sum(-1)


def binary_cross_entropy(scores: TensorLike, targets: TensorLike) -> Tensor:
    """The loss of each yes-or-no prediction, whose probability is `sigmoid(scores)`.

    The targets lie from 0 to 1, or are bools. PyTorch calls this
    `binary_cross_entropy_with_logits`, and averages it.
    """
    scores = as_tensor("binary_cross_entropy", scores)
    targets = as_tensor("binary_cross_entropy", targets)
    # Broadcasting a column against a row would give a loss that looks fine and is wrong.
    if targets.shape not in (scores.shape, ()):
        raise ValueError(
            f"[binary_cross_entropy] expected targets of shape {scores.shape}, got {targets.shape}"
        )
    return _binary_cross_entropy(scores, targets)


def _along(name: str, on_last_axis: "_core.Operation[Tensor]", x: TensorLike, axis: int) -> Tensor:
    if axis == -1:
        return on_last_axis(x)
    x = as_tensor(name, x)
    axis = axis_number(name, axis, x.shape)
    if axis == x.ndim - 1:
        return on_last_axis(x)
    turned = on_last_axis(layout.strided(x, 0, *_swapped_with_last(x.shape, axis)))
    return layout.strided(turned, 0, *_swapped_with_last(turned.shape, axis))


@functools.lru_cache(256)
def _swapped_with_last(shape: tuple[int, ...], axis: int) -> tuple[list[int], list[int]]:
    """The lengths and the strides of that transpose."""
    both = list(shape), layout.strides_of(shape)
    for numbers in both:
        numbers[axis], numbers[-1] = numbers[-1], numbers[axis]
    return both

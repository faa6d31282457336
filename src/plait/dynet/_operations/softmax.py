"""From scores to distributions, along axis 0 unless another is named."""

from collections.abc import Sequence

import numpy as np

from plait import _core
from plait._base import FLOAT32, Array
from plait.dynet._expressions.arguments import core_axis
from plait.dynet._expressions.composed import composed
from plait.dynet._expressions.expression import Expression, from_core, frontend, operation
from plait.dynet._expressions.graph import expecting_infinity
from plait.dynet._expressions.layout import alike, move_axis, with_rank
from plait.dynet._expressions.native import index_constant, numpy_operation, shape_of
from plait.dynet._operations.elementwise import with_gradient_mode
from plait.engine.internal import shortcut

_softmax, _log_softmax = operation("softmax"), operation("log_softmax")
_where, _equal = operation("where", batch_first=True), operation("equal", batch_first=True)
_argmax, _to_float = operation("argmax", axis=-1, keep_axis=True), operation("cast", dtype=FLOAT32)


@shortcut(_softmax)
def softmax(x: Expression, d: int = 0) -> Expression:
    return _softmax_along(x, d) if d else _softmax(x)


@composed
def _softmax_along(x: Expression, d: int) -> Expression:
    rank = len(shape_of("softmax", x))
    padded = with_rank(x, max(rank, 3))
    axis = core_axis("softmax", d, padded._shape)
    return with_rank(move_axis(_softmax(move_axis(padded, axis, -1)), -1, axis), rank)


@shortcut(_log_softmax)
def log_softmax(x: Expression, restrict: Sequence[int] | None = None) -> Expression:
    """With `restrict`, only those rows take part, and the others are minus infinity."""
    if restrict is None:
        return _log_softmax(x)
    rows = shape_of("log_softmax", x)[-1]
    allowed = index_constant("log_softmax", restrict, rows)
    return _masked_log_softmax(x, _core.mask_of(frontend, allowed, rows))


@composed
def _masked_log_softmax(x: Expression, mask: Expression) -> Expression:
    before = expecting_infinity.set(True)
    try:
        return _where(mask, _log_softmax(_where(mask, x, -np.inf)), -np.inf)
    finally:
        expecting_infinity.reset(before)


@composed
def argmax(x: Expression, gradient_mode: str) -> Expression:
    """One-hot, at the first largest element."""
    positions = from_core(np.arange(shape_of("argmax", x)[-1])[None])
    return with_gradient_mode("argmax", _to_float(_equal(_argmax(x), positions)), x, gradient_mode)


def _project_to_simplex(x: Array) -> Array:
    x = x.astype(np.float64) - x.max(-1, keepdims=True)
    descending = -np.sort(-x)
    thresholds = (np.cumsum(descending, -1) - 1) / np.arange(1, x.shape[-1] + 1)
    projected: Array = np.maximum(x - thresholds.max(-1, keepdims=True), 0)
    return projected


def _sparsemax_backward(gradient: Array, output: Array, x: Array) -> Array:
    support = output > 0
    mean = (gradient * support).sum(-1, keepdims=True) / support.sum(-1, keepdims=True)
    return np.where(support, gradient - mean, 0)


_sparsemax = numpy_operation("sparsemax", _project_to_simplex, _sparsemax_backward)


@composed
def sparsemax(x: Expression) -> Expression:
    shape_of("sparsemax", x)
    return _sparsemax(x)


def _bounded_softmax(x: Array, bounds: Array) -> Array:
    """Clamp probabilities to their bounds, renormalize the rest, and repeat until all fit."""
    held = np.zeros(x.shape, bool)
    while True:
        scores = np.where(held, -np.inf, x.astype(np.float64))
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        left = 1 - (bounds * held).sum(-1, keepdims=True)
        shares = np.where(held, bounds, left * weights / weights.sum(-1, keepdims=True))
        if not (over := shares > bounds).any():
            return shares
        held |= over


def _bounded_softmax_backward(
    gradient: Array, output: Array, x: Array, bounds: Array
) -> tuple[Array, Array]:
    held = output >= bounds
    free = np.where(held, 0, output)
    mass = free.sum(-1, keepdims=True)
    centred = gradient - (free * gradient).sum(-1, keepdims=True) / np.where(mass > 0, mass, 1)
    return free * centred, held * centred


_constrained = numpy_operation("constrained_softmax", _bounded_softmax, _bounded_softmax_backward)


@composed
def constrained_softmax(x: Expression, y: Expression) -> Expression:
    """The distribution nearest to `softmax(x)` that stays under the bounds `y`."""
    return _constrained(*alike("constrained_softmax", [x, y]))

"""The gradients of the other primitives, written in plait's own operations."""

import math
from collections.abc import Sequence

import numpy as np

from plait.engine import _layout
from plait.engine._gradients.elementwise import native
from plait.engine._gradients.step import Flow, Outer, Rows, Rule, Step, shaped, summed_to, where
from plait.engine._tensor import Tensor, tensor

_softmax, _chain_rule = native("softmax"), native("chain_rule")


def _around(shape: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    """The sizes before the axis, along it, and after it."""
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _swapped(x: Tensor) -> Tensor:
    return x.transpose(*range(x.ndim - 2), -1, -2)


def _as_rows(x: Tensor) -> Tensor:
    return shaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _product(step: Step, slot: int, g: Tensor) -> Flow:
    """`a @ b`, plus any third operand."""
    a, b, *addend = step.operands
    if slot == 2:
        return summed_to(g, addend[0].shape)
    if a.ndim == b.ndim == 1:
        return g * step.operands[1 - slot]
    if b.ndim == 1:
        return g.reshape(-1) @ _as_rows(a) if slot else Outer(g.reshape(1, g.size), _as_rows(b))
    if b.ndim == 2:
        return Outer(_as_rows(a), _as_rows(g)) if slot else g @ b.T
    if a.ndim == 1:
        a, g = _as_rows(a), g.reshape(*g.shape[:-1], 1, g.shape[-1])
    return summed_to(_swapped(a) @ g, b.shape) if slot else summed_to(g @ _swapped(b), a.shape)


def _product_with_transpose(step: Step, slot: int, g: Tensor) -> Flow:
    x, matrix = step.operands
    return Outer(_as_rows(g), _as_rows(x)) if slot else g @ matrix


def _strided(step: Step, slot: int, g: Tensor) -> Flow:
    offset, size = step.attributes[0], step.operands[0].size
    strides = step.attributes[1 + g.ndim :]
    if repeated := tuple(at for at in range(g.ndim) if not strides[at] and g.shape[at] > 1):
        g = g.sum(repeated, keepdims=True)
    order = sorted(range(g.ndim), key=lambda at: -strides[at])
    axes = [(g.shape[at], strides[at]) for at in order if g.shape[at] > 1]
    if not _are_nested(axes):
        ids = offset + np.tensordot(np.array(strides, int), np.indices(g.shape), 1)
        return Rows(g.reshape(g.size, 1), tensor(ids.ravel()), size)
    # In the operand's order, with zeros in the gaps after each axis, it is one run of elements.
    g = g.transpose(order)
    for _, stride in reversed(axes):
        size_of_item = g.size // math.prod(n for n, outer in axes if outer >= stride)
        g = _padded(g.reshape(g.size // size_of_item, size_of_item), 0, stride - size_of_item)
    run = g.reshape(-1)[: size - offset]
    return _padded(run, offset, size - offset - run.size)


def _are_nested(axes: Sequence[tuple[int, int]]) -> bool:
    """Whether each step of an axis goes forwards, past all of the axes after it."""
    extents = [length * stride for length, stride in axes[1:]] + [1]
    return all(stride >= max(extent, 1) for (_, stride), extent in zip(axes, extents, strict=False))


def _padded(x: Tensor, before: int, after: int) -> Tensor:
    """With zeros along the last axis."""
    widths = [0, 0] * (x.ndim - 1) + [before, after]
    return native("pad").apply((x, 0.0), *widths) if before or after else x


def _pad(step: Step, slot: int, g: Tensor) -> Flow | None:
    strides = _layout.strides_of(g.shape)
    corner = sum(a * b for a, b in zip(step.attributes[::2], strides, strict=True))
    return None if slot else _layout.strided(g, corner, step.operands[0].shape, strides)


def _take(step: Step, slot: int, g: Tensor) -> Flow:
    (x, ids), (axis, wraps) = step.operands, step.attributes
    outer, length, inner = _around(x.shape, axis)
    ids = (ids % length if wraps else ids).reshape(-1)
    if outer != 1:
        ids = (ids + np.arange(outer)[:, None] * length).reshape(-1)
    return Rows(g.reshape(ids.size, inner), ids, outer * length)


def _take_along_axis(step: Step, slot: int, g: Tensor) -> Flow:
    (x, ids), axis = step.operands, step.attributes[0]
    outer, length, inner = _around(x.shape, axis)
    starts = np.arange(outer)[:, None, None] * length * inner + np.arange(inner)
    places = (ids % length).reshape(_around(ids.shape, axis)) * inner + starts
    return Rows(g.reshape(g.size, 1), places.reshape(-1), x.size)


def _cumsum(step: Step, slot: int, g: Tensor) -> Flow:
    lines = g.reshape(_around(g.shape, step.attributes[0]))
    return lines[:, ::-1].cumsum(1)[:, ::-1]


def _reduction(step: Step, slot: int, g: Tensor) -> Flow:
    (x,), (axis, _, flattens) = step.operands, step.attributes
    outer, length, inner = extents = (1, x.size, 1) if flattens else _around(x.shape, axis)
    g = g.reshape(outer, 1, inner)
    if step.primitive == "sum":
        return _layout.broadcast_to(g, extents)
    x = x.reshape(extents)
    if step.primitive == "norm":
        norm = step.results[0].reshape(g.shape)
        return x * where(is_zero := norm == 0, 0.0, g / where(is_zero, 1.0, norm))
    chosen = x.argmax(1, True) if step.primitive == "max" else x.argmin(1, True)
    return where(chosen == np.arange(length)[:, None], g, 0.0)


def _softmax_rule(step: Step, slot: int, g: Tensor) -> Flow:
    y = step.results[0]
    return y * (g - (g * y).sum(-1, keepdims=True))


def _log_softmax(step: Step, slot: int, g: Tensor) -> Flow:
    return g - native("exp")(step.results[0]) * g.sum(-1, keepdims=True)


def _by_row(x: Tensor, scores: Tensor) -> Tensor:
    return x.reshape(*scores.shape[:-1], 1)


def _logsumexp(step: Step, slot: int, g: Tensor) -> Flow:
    x = step.operands[0]
    is_masked = _by_row(step.results[0], x) == -math.inf  # As an impossible path of a CRF is.
    return _softmax(where(is_masked, 0.0, x)) * where(is_masked, 0.0, _by_row(g, x))


def _is_label(x: Tensor, labels: Tensor) -> Tensor:
    return labels.reshape(*labels.shape, 1) == np.arange(x.shape[-1])


def _cross_entropy(step: Step, slot: int, g: Tensor) -> Flow:
    x, labels = step.operands
    return _chain_rule(_by_row(g, x), _softmax(x) - _is_label(x, labels))


def _hinge(step: Step, slot: int, g: Tensor) -> Flow | None:
    if slot:
        return None
    x, labels, margin = step.operands
    is_label = _is_label(x, labels)
    right = where(is_label, x, 0.0).sum(-1, keepdims=True)
    counts = (x - right + margin.reshape(()) > 0) & ~is_label
    return g * (counts - is_label * counts.sum(-1, keepdims=True))


RULES: dict[str, Rule] = {
    "matmul": _product,
    "affine": _product,
    "thin_affine": _product,
    "matmul_transposed": _product_with_transpose,
    "add_n": lambda step, slot, g: g,
    "cast": lambda step, slot, g: g,
    "to_device": lambda step, slot, g: g.to(step.operands[0].device),
    "strided": _strided,
    "pad": _pad,
    "take": _take,
    "column_lookup": _take,
    "column_pick": _take,
    "take_along_axis": _take_along_axis,
    "segment_sum": lambda step, slot, g: g[step.operands[1]],
    "cumsum": _cumsum,
    **dict.fromkeys(["sum", "max", "min", "norm"], _reduction),
    "softmax": _softmax_rule,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "cross_entropy": _cross_entropy,
    "hinge": _hinge,
}


def split(step: Step, g: Tensor) -> list[Flow | None]:
    """The flows into all the operands of `concat` or `stack`, of which there may be very many."""
    outer, length, inner = _around(g.shape, step.attributes[0])
    flows: list[Flow | None] = []
    start = 0
    for x, is_wanted in zip(step.operands, step.wanted, strict=True):
        width = x.size // max(outer, 1)
        part = (outer, width), (length * inner, 1)
        flows.append(_layout.strided(g, start, *part) if is_wanted else None)
        start += width
    return flows

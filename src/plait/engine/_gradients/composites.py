"""Primitives whose gradient is that of the plainer operations which they stand for."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from plait.engine._gradients.elementwise import native
from plait.engine._gradients.lstm import decomposed_cell
from plait.engine._gradients.step import Step, concat, shaped, where
from plait.engine._tensor import Tensor


def _fused(step: Step) -> list[Tensor]:
    """A call's arguments are positions among the operands and the results of earlier calls."""
    (batch_first, calls), values = step.attributes, list(step.operands)
    for name, arguments in calls:
        values.append(native(name).apply([values[at] for at in arguments], batch_first=batch_first))
    return values[-1:]


def _norm(step: Step) -> list[Tensor]:
    x, gain, eps, *bias = step.operands
    if step.primitive == "layer_norm":
        x = x - x.mean(-1, keepdims=True)
    y = x / native("sqrt")((x * x).mean(-1, keepdims=True) + eps.reshape(())) * gain
    return [y + bias[0] if bias else y]


def _column_affine(step: Step) -> list[Tensor]:
    matrix, x, *addend = (
        shaped(one, (len(one), math.prod(one.shape[1:-1]), one.shape[-1])) for one in step.operands
    )
    return [x @ matrix + addend[0] if addend else x @ matrix]


def _linear_cross_entropy(step: Step) -> list[Tensor]:
    (x, labels, matrix), (transposed, _) = step.operands, step.attributes
    return [native("cross_entropy")(x @ (matrix.T if transposed else matrix), labels)]


def _attention(step: Step) -> list[Tensor]:
    queries, keys, values, scale, bias, rate, key, *more = step.operands
    causal, window, is_biased, drops, _, heads = step.attributes
    keys, values = concat([keys, *more[::2]]), concat([values, *more[1::2]])
    if is_flat := heads > 0:
        queries, keys, values = (x.reshape(len(x), heads, -1) for x in (queries, keys, values))
    (count, heads, width), (key_count, key_heads, _) = queries.shape, keys.shape
    rows = heads // key_heads * count  # Each head of the keys serves a group of heads at once.
    grouped = (queries * scale.reshape(())).transpose(1, 0, 2).reshape(key_heads, rows, width)
    scores = (grouped @ keys.transpose(1, 2, 0)).reshape(heads, count, key_count)
    if is_biased:  # A query that sees no key gets finite weights, which are then made zero.
        scores = where(is_hidden := bias == -math.inf, float(np.finfo("f").min), scores + bias)
    if causal or window:
        behind = np.arange(-count, 0)[:, None] - np.arange(-key_count, 0)
        is_near = ((behind >= 0) | (not causal)) & ((abs(behind) < window) | (not window))
        scores = where(is_near, scores, -math.inf)
    weights = native("softmax")(scores)
    if is_biased:
        weights = where(is_hidden, 0.0, weights)
    if drops:
        weights = native("dropout")(weights, rate, key)
    mixed = weights.reshape(key_heads, rows, key_count) @ values.transpose(1, 0, 2)
    mixed = mixed.reshape(heads, count, values.shape[2]).transpose(1, 0, 2)
    return [mixed.reshape(count, -1) if is_flat else mixed]


# By the first word of the primitive's name.
DECOMPOSITIONS: dict[str, Callable[[Step], list[Tensor]]] = {
    "fused": _fused,
    "lstm_cell": decomposed_cell,
    "layer_norm": _norm,
    "rms_norm": _norm,
    "column_affine": _column_affine,
    "linear_cross_entropy": _linear_cross_entropy,
    "attention": _attention,
}


def is_merged(step: Step) -> bool:
    return len(step.results) > 1 and not step.primitive.startswith("lstm_")


def unmerged(step: Step) -> Iterator[Step]:
    """A step for each of the products that a compiled function has merged."""
    common = step.attributes[-1]
    others = [slot for slot in range(len(step.operands)) if slot != common]
    count = len(others) // len(step.results)
    for part, result in enumerate(step.results):
        slots = others[part * count : (part + 1) * count]
        slots.insert(common, common)
        operands, wanted = [step.operands[at] for at in slots], [step.wanted[at] for at in slots]
        yield step._replace(operands=operands, wanted=wanted, results=[result])

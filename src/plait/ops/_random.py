"""Random operations. What they draw depends on the seed, and not on batching or threads."""

import contextlib
import math
from collections.abc import Sequence

from plait._base import axis_number, real_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_shape, as_tensor, draw_key, graph_for, operation
from plait.ops._arithmetic import cos, log, log1p, maximum, sqrt

_dropout, _uniform = operation("dropout"), operation("uniform")
_winner = operation("categorical")


def dropout(x: TensorLike, rate: float = 0.5) -> Tensor:
    """Zero each element with probability `rate`, and scale the others by `1 / (1 - rate)`.

    It does nothing where nothing is being trained: in `Graph(train=False)`, and outside any graph.
    """
    x, rate = as_tensor("dropout", x), real_number("dropout", "a rate", rate, 0, 1)
    graph = graph_for(x)
    if rate == 0 or graph is None or not graph.train:
        return x
    return _dropout(x, rate, draw_key(graph))


def uniform(shape: int | Sequence[int] = ()) -> Tensor:
    """Random numbers from 0 up to, but not including, 1."""
    return _uniform.apply((draw_key(graph_for()),), *as_shape("uniform", shape))


def normal(shape: int | Sequence[int] = ()) -> Tensor:
    """Random numbers from the standard normal distribution.

    In `mean + deviation * normal(shape)`, gradients reach the mean and the deviation.
    """
    shape = as_shape("normal", shape)
    # The transform of Box and Muller.
    return sqrt(-2.0 * log1p(-uniform(shape))) * cos(math.tau * uniform(shape))


def categorical(scores: TensorLike, axis: int = -1) -> Tensor:
    """A class drawn with the probabilities `softmax(scores, axis)`, one for each row of scores.

    It is an int64 tensor, which indexes without a read. A class whose score is minus infinity is
    never drawn. If a row has no other, or has NaN or plus infinity, reading raises `ValueError`.
    """
    scores = as_tensor("categorical", scores)
    if not scores.shape[axis_number("categorical", axis, scores.shape)]:
        raise ValueError(f"[categorical] expected at least one class, got shape {scores.shape}")
    # Each score gets Gumbel noise, and the largest wins. Beside huge scores, the noise would be
    # rounded away, so the largest is made zero first.
    with graph_for(scores) or contextlib.nullcontext():
        noise = -log(-log(maximum(uniform(scores.shape), 2.0**-25)))
    return _winner.apply((scores - scores.max(axis, keepdims=True) + noise,), axis=axis)

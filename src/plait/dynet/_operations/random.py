"""Random inputs, noise and dropout. Dropout is off in a `plait.Graph(train=False)`."""

import math

import numpy as np

from plait import engine
from plait.dynet._expressions.arguments import (
    Dim,
    Shape,
    as_number,
    as_rate,
    as_shape,
    as_whole,
    core_axis,
)
from plait.dynet._expressions.composed import composed
from plait.dynet._expressions.expression import Expression, from_core, operation
from plait.dynet._expressions.graph import current_graph, existing_graph, graph_state
from plait.dynet._expressions.native import shape_of
from plait.dynet._operations.elementwise import cmult, cos, log, sqrt
from plait.engine.internal import draw_key, eager_stream

_uniform, _less = operation("uniform").apply, operation("less", batch_first=True)
_dropout, _where = operation("dropout", batch_first=True), operation("where", batch_first=True)


def reset_random_seed(seed: int) -> None:
    """Fix the initial weights, and the draws, that come after this call."""
    engine.seed(as_whole("reset_random_seed", "a seed", seed))
    if (graph := existing_graph()) is not None:
        graph._stream = eager_stream().next_child()
        graph_state().initial_states.clear()  # Later ones draw new dropout masks.


def _draw(shape: Shape) -> Expression:
    """Uniform from 0 up to, but not including, 1."""
    key: object = draw_key(current_graph())  # Inside `plait.compile` it is an expression already.
    return _uniform((from_core(np.array([key])) if isinstance(key, int) else key,), *shape)


def _draw_normal(shape: Shape) -> Expression:
    """By the method of Box and Muller."""
    return cmult(sqrt(log(1.0 - _draw(shape)) * -2.0), cos(_draw(shape) * math.tau))


@composed
def random_uniform(dim: Dim, left: float, right: float, batch_size: int = 1) -> Expression:
    left, right = (as_number("random_uniform", "a bound", bound) for bound in (left, right))
    return _draw(as_shape("random_uniform", dim, batch_size)) * (right - left) + left


@composed
def random_normal(
    dim: Dim, mean: float = 0.0, stddev: float = 1.0, batch_size: int = 1
) -> Expression:
    draws = _draw_normal(as_shape("random_normal", dim, batch_size))
    spread = as_number("random_normal", "a deviation", stddev, 0)
    return draws * spread + as_number("random_normal", "a mean", mean)


@composed
def random_bernoulli(dim: Dim, p: float, scale: float = 1.0, batch_size: int = 1) -> Expression:
    draws = _draw(as_shape("random_bernoulli", dim, batch_size))
    chosen = _less(draws, as_rate("random_bernoulli", p))
    return _where(chosen, as_number("random_bernoulli", "a scale", scale), 0.0)


@composed
def random_gumbel(dim: Dim, mu: float = 0.0, beta: float = 1.0, batch_size: int = 1) -> Expression:
    draws = _draw(as_shape("random_gumbel", dim, batch_size)) + 1e-20  # Never 0.
    spread = as_number("random_gumbel", "a scale", beta, 0)
    return as_number("random_gumbel", "a mode", mu) - log(-log(draws)) * spread


@composed
def noise(x: Expression, stddev: float) -> Expression:
    return _draw_normal(shape_of("noise", x)) * as_number("noise", "a deviation", stddev, 0) + x


def dropout(x: Expression, p: float) -> Expression:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`."""
    if type(x) is not Expression:
        shape_of("dropout", x)
    rate = p if type(p) is float and 0.0 <= p <= 1.0 else as_rate("dropout", p)
    graph = x._graph or current_graph()
    return _dropout(x, rate, graph._draw_key()) if rate and graph.train else x


def masked(x: Expression, mask_shape: Shape, rate: float, key: int) -> Expression:
    """Dropout by a mask that is broadcast over `x`. The same key gives the same mask."""
    if mask_shape == x._shape:
        return _dropout(x, rate, key)
    return cmult(x, _dropout(from_core(np.ones(mask_shape, np.float32)), rate, key))


def _drop_together(owner: str, x: Expression, mask_shape: Shape, p: float) -> Expression:
    rate, graph = as_rate(owner, p), x._graph or current_graph()
    return masked(x, mask_shape, rate, draw_key(graph)) if rate and graph.train else x


@composed
def dropout_dim(x: Expression, d: int, p: float) -> Expression:
    """Dropout with a mask that is the same all along axis `d`."""
    shape = shape_of("dropout_dim", x)
    axis = core_axis("dropout_dim", d, shape)
    return _drop_together("dropout_dim", x, (*shape[:axis], 1, *shape[axis + 1 :]), p)


@composed
def dropout_batch(x: Expression, p: float) -> Expression:
    """Dropout of whole members of the batch."""
    return _drop_together("dropout_batch", x, (shape_of("dropout_batch", x)[0], 1), p)


@composed
def block_dropout(x: Expression, p: float) -> Expression:
    """Dropout of everything or nothing."""
    shape_of("block_dropout", x)
    return _drop_together("block_dropout", x, (1, 1), p)

"""Attention, and rotary positions."""

from collections.abc import Sequence

import numpy as np

from plait._base import BOOL, real_number, whole_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_indices, as_tensor, draw_key, graph_for, operation
from plait.ops._arithmetic import cos, sin, where
from plait.ops._shapes import concat

_attention = operation("attention")


def attention(
    queries: TensorLike,
    keys: TensorLike,
    values: TensorLike,
    *,
    causal: bool = False,
    window: int | None = None,
    bias: TensorLike | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`softmax(scale * queries @ keys.T + bias) @ values` for each head, in linear memory.

    All three, and the result, have the shape (length, heads, width). Keys and values may have fewer
    heads, each of which then serves a group of neighbouring heads of the queries. The values may
    have a width of their own. A query that may see no key gives zeros.

    Args:
        causal: Hides from each query the keys after it. The last query is at the last key.
        window: Hides the keys that are this many places from the query, or more.
        bias: Numbers that broadcast to (heads, queries, keys), where minus infinity hides a key.
            Or else bools, true where a key may be seen.
        scale: By default it is `1 / sqrt(width)`.
        dropout: The rate of dropout on the weights, in a graph for training.
    """
    queries, keys, values = (as_tensor("attention", x) for x in (queries, keys, values))
    if scale is None:
        scale = (queries.shape[-1] if queries.ndim and queries.size else 1) ** -0.5
    return attend(
        queries,
        [(keys, values)],
        bool(causal),
        0 if window is None else whole_number("attention", "a window", window, least=1),
        as_bias(bias),
        real_number("attention", "a scale", scale, least=-np.inf),
        real_number("attention", "a dropout rate", dropout, 0, 1),
    )


def attend(
    queries: Tensor,
    pieces: Sequence[tuple[Tensor, Tensor]],
    causal: bool,
    window: int,
    bias: Tensor | None,
    scale: float,
    dropout: float = 0.0,
    narrow: bool = False,
    heads: int = 0,
) -> Tensor:
    """`attention` with checked settings, over keys and values that may be in several pieces.

    Args:
        narrow: Rounds as a cache in bfloat16 does.
        heads: If given, all are matrices whose rows have this many heads side by side. That needs
            no reshaping, so one trace serves every length.
    """
    graph = (graph_for(queries) or graph_for(pieces[0][0])) if dropout else None
    drops = graph is not None and graph.train
    keys, values = pieces[0]
    rate, key = (dropout, draw_key(graph)) if drops else (0.0, 0)
    operands = queries, keys, values, scale, 0.0 if bias is None else bias, rate, key
    return _attention.apply(
        sum(pieces[1:], operands),
        causal=causal,
        window=window,
        biased=bias is not None,
        drops=drops,
        narrow=narrow,
        heads=heads,
    )


def as_bias(given: TensorLike | None) -> Tensor | None:
    """What is added to the scores, from numbers or from a mask."""
    if given is None:
        return None
    bias: Tensor = as_tensor("attention", given)
    return where(bias, 0.0, -np.inf) if bias._dtype == BOOL else bias


def rotary(
    x: TensorLike,
    positions: TensorLike = 0,
    *,
    base: float = 10_000.0,
    frequencies: TensorLike | None = None,
) -> Tensor:
    """Queries or keys with rotary positions (Su and others, 2021).

    `x` has the shape (length, heads, width) or (length, width). With n frequencies, elements i and
    i + n of each head turn together, by the position times frequency i. The others do not turn.

    Args:
        positions: The position of each row, or of the first if they follow one another.
        base: Frequency i is `base ** (-2 * i / width)`.
        frequencies: In radians a position, in place of those that `base` gives.
    """
    x, positions = as_tensor("rotary", x), as_indices("rotary", positions)
    if x.ndim not in (2, 3):
        raise ValueError(f"[rotary] expected shape (length, heads, width), got {x.shape}")
    length, width = len(x), x.shape[-1]
    if positions.shape not in ((), (length,)):
        raise ValueError(
            f"[rotary] expected one position, or one for each of {length} rows, "
            f"got shape {positions.shape}"
        )
    if frequencies is None:
        if real_number("rotary", "a base", base) == 0 or width % 2:
            raise ValueError(
                f"[rotary] expected an even width and a positive base, got {width} and {base}"
            )
        frequencies = float(base) ** (-np.arange(0, width, 2) / max(width, 1))
    frequencies = as_tensor("rotary", frequencies)
    if frequencies.ndim != 1 or 2 * frequencies.size > width:
        raise ValueError(
            f"[rotary] expected a list of at most {width // 2} frequencies, "
            f"got shape {frequencies.shape}"
        )
    if not positions.ndim:
        positions = positions + np.arange(length)
    return rotate(x, *turns_at(positions, frequencies))


def turns_at(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, with a row for each position."""
    angles = positions.reshape(len(positions), 1) * frequencies
    return cos(angles), sin(angles)


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    length, pairs = cosines.shape
    if x.ndim == 3:
        cosines, sines = cosines.reshape(length, 1, pairs), sines.reshape(length, 1, pairs)
    a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
    rest = [x[..., 2 * pairs :]] if 2 * pairs < x.shape[-1] else []
    return concat([a * cosines - b * sines, b * cosines + a * sines, *rest], -1)

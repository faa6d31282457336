"""Initial weights."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, cast

import numpy as np

from plait._base import Array, check_size, whole_number
from plait.engine import Parameter
from plait.engine.internal import weight_generator

_wants_shapes = ContextVar("wants_shapes", default=False)


class Unfilled(NamedTuple):
    """What a layer that is made under `shapes_only` has in the place of a parameter."""

    shape: tuple[int, ...]
    initial_values: Callable[[], Array]


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Layers that are made inside it take no memory. The caller must give them their weights."""
    token = _wants_shapes.set(True)
    try:
        yield
    finally:
        _wants_shapes.reset(token)


def sizes(layer: object, **given: int) -> list[int]:
    return [whole_number(type(layer).__name__, name, n, least=1) for name, n in given.items()]


def uniform(shape: tuple[int, ...], bound: float) -> Parameter:
    def draw() -> Array:
        values = weight_generator().random(shape, np.float32)
        values -= 0.5
        values *= 2 * bound
        return values

    return _parameter(shape, draw)


def glorot(inputs: int, outputs: int, gates: int = 1) -> Parameter:
    """A matrix for `x @ matrix`, of `gates` blocks side by side (Glorot and Bengio, 2010)."""
    return uniform((inputs, gates * outputs), math.sqrt(6 / (inputs + outputs)))


def constant(size: int, value: float = 0) -> Parameter:
    return _parameter((size,), lambda: np.full(size, value, np.float32))


def _parameter(shape: tuple[int, ...], values: Callable[[], Array]) -> Parameter:
    if _wants_shapes.get():
        return cast(Parameter, Unfilled(shape, values))
    check_size("Parameter", shape)
    return Parameter(values())

"""Initial weights."""

import math

import numpy as np

from plait._base import check_size, whole_number
from plait.engine import Parameter
from plait.engine.internal import weight_generator


def sizes(layer: object, **given: int) -> list[int]:
    return [whole_number(type(layer).__name__, name, n, least=1) for name, n in given.items()]


def uniform(shape: tuple[int, ...], bound: float) -> Parameter:
    check_size("Parameter", shape)
    values = weight_generator().random(shape, np.float32)
    values -= 0.5
    values *= 2 * bound
    return Parameter(values)


def glorot(inputs: int, outputs: int, gates: int = 1) -> Parameter:
    """A matrix for `x @ matrix`, of `gates` blocks side by side (Glorot and Bengio, 2010)."""
    return uniform((inputs, gates * outputs), math.sqrt(6 / (inputs + outputs)))


def constant(size: int, value: float = 0) -> Parameter:
    check_size("Parameter", (size,))
    return Parameter(np.full(size, value, np.float32))

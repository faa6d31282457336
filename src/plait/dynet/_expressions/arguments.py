"""Checks of arguments, which raise what DyNet's programs catch."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from plait import _core
from plait._base import Array, as_array, describe, real_number, whole_number
from plait.dynet._expressions.errors import EmptyListError
from plait.dynet._expressions.native import Shape, dim_of

Dim = int | tuple[int, ...]

MOST_AXES = 7
MOST_ELEMENTS = 2**32 - 1


def as_whole(owner: str, what: str, value: Any, least: int | None = None) -> int:
    """DyNet truncates a float, and programs from Python 2 rely on it: `hidden / 2`."""
    if type(value) is int and (least is None or value >= least):
        return value
    if isinstance(value, float | np.floating) and math.isfinite(value):
        value = int(value)
    return whole_number(owner, what, value, least)


def as_index(owner: str, index: Any) -> int:
    try:
        return operator.index(index)
    except TypeError:
        return as_whole(owner, "an index", index)


def as_dim(owner: str, dim: Dim) -> Shape:
    if not isinstance(dim, tuple | int | float | np.number):
        raise TypeError(f"[{owner}] expected an integer or a tuple as a shape, got {describe(dim)}")
    lengths = dim if isinstance(dim, tuple) else (dim,)
    checked = tuple([as_whole(owner, "a length", length, 0) for length in lengths]) or (1,)
    if len(checked) > MOST_AXES or math.prod(checked) > MOST_ELEMENTS:
        raise ValueError(
            f"[{owner}] expected at most {MOST_AXES} axes and {MOST_ELEMENTS} elements, "
            f"got shape {checked}"
        )
    return checked


def as_shape(owner: str, dim: Dim, batch_size: int) -> Shape:
    shape = (as_whole(owner, "a batch size", batch_size, 1), *as_dim(owner, dim)[::-1])
    if math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(
            f"[{owner}] expected at most {MOST_ELEMENTS} elements, got {dim_of(shape)}"
        )
    return shape


def core_axis(owner: str, d: int, shape: Shape) -> int:
    """Where DyNet's axis `d` lies in `shape`."""
    if not 0 <= whole_number(owner, "an axis", d) < len(shape) - 1:
        raise _core.OutOfRangeError(f"[{owner}] expected an axis of {dim_of(shape)}, got {d}")
    return len(shape) - 1 - d


def as_indices(owner: str, given: Any, limit: int) -> Array:
    """A flat array of at least one index, each from 0 up to but not including `limit`."""
    given = list(given) if isinstance(given, Iterable) else given
    indices = as_array(owner, given)
    if indices.size == 0:
        raise EmptyListError(f"[{owner}] expected at least one index, got none")
    if indices.ndim != 1:
        raise TypeError(f"[{owner}] expected a list of integers, got {describe(given)}")
    if indices.dtype != np.int64:
        indices = np.array([as_index(owner, index) for index in np.array(given, float)])
    if (outside := indices[(indices < 0) | (indices >= limit)]).size:
        raise _core.OutOfRangeError(
            f"[{owner}] expected an index from 0 to {limit - 1}, got {outside[0]}"
        )
    return indices


def as_number(owner: str, what: str, value: float) -> float:
    return real_number(owner, what, value, -math.inf)


def as_rate(owner: str, rate: float) -> float:
    return real_number(owner, "a probability", rate, 0, 1)


def check_list(owner: str, xs: object) -> None:
    if not isinstance(xs, list):
        raise TypeError(f"[{owner}] expected a list of expressions, got {describe(xs)}")
    if not xs:
        raise EmptyListError(f"[{owner}] expected at least one expression, got an empty list")


def check_device(owner: str, device: str | bytes) -> None:
    if device not in ("", "CPU", b"", b"CPU"):
        raise RuntimeError(f"[{owner}] expected the device 'CPU', got {device!r}")

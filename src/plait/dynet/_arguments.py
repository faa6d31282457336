"""Checks of arguments, which raise what DyNet's programs catch."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from plait import _core
from plait.dynet._errors import EmptyListError
from plait.dynet._native import Shape, dim_of
from plait.engine._arrays import Array, as_array, describe
from plait.engine._checks import real_number, whole_number

Dim = int | tuple[int, ...]

MOST_AXES = 7
MOST_ELEMENTS = 2**32 - 1


def as_dim(owner: str, dim: Dim) -> Shape:
    if not isinstance(dim, tuple | int | np.integer):
        raise TypeError(f"[{owner}] expected an integer or a tuple as a shape, got {describe(dim)}")
    lengths = dim if isinstance(dim, tuple) else (dim,)
    checked = tuple([whole_number(owner, "a length", length, 0) for length in lengths]) or (1,)
    if len(checked) > MOST_AXES or math.prod(checked) > MOST_ELEMENTS:
        raise ValueError(
            f"[{owner}] expected at most {MOST_AXES} axes and {MOST_ELEMENTS} elements, "
            f"got shape {checked}"
        )
    return checked


def as_shape(owner: str, dim: Dim, batch_size: int) -> Shape:
    shape = (whole_number(owner, "a batch size", batch_size, 1), *as_dim(owner, dim)[::-1])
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
    indices = as_array(owner, list(given) if isinstance(given, Iterable) else given)
    if indices.size == 0:
        raise EmptyListError(f"[{owner}] expected at least one index, got none")
    if indices.ndim != 1 or indices.dtype != np.int64:
        raise TypeError(f"[{owner}] expected a list of integers, got {describe(given)}")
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

"""Checks of arguments, which raise what DyNet's programs catch.

DyNet is column-major with the batch last, so its ((r, c), B) is the core's (B, c, r), over the
same bytes. In this package a `dim` is in DyNet's order, and a `shape` in the core's.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence, Set, ValuesView
from typing import Any

import numpy as np

from plait import _core
from plait._base import Array, as_array, describe, real_number, whole_number
from plait.dynet._expressions.errors import EmptyListError
from plait.engine.internal import strides_of

Shape = tuple[int, ...]
Dim = int | tuple[int, ...]

MOST_AXES = 7
MOST_ELEMENTS = 2**32 - 1


def dim_of(shape: Shape) -> tuple[Shape, int]:
    return shape[:0:-1], shape[0]


def _is_number(value: Any) -> bool:
    """Whether `float` takes it, other than as text: a NumPy scalar, say, or a `Decimal`."""
    return hasattr(type(value), "__float__") and not isinstance(value, str | bytes)


def as_whole(owner: str, what: str, value: Any, least: int | None = None) -> int:
    """DyNet truncates a float, and programs from Python 2 rely on it: `hidden / 2`."""
    if type(value) is int and (least is None or value >= least):
        return value
    if _is_number(value) and not hasattr(type(value), "__index__") and math.isfinite(value):
        value = int(value)
    elif isinstance(value, np.ndarray | np.bool_) and value.ndim == 0:
        return as_whole(owner, what, value.item(), least)
    return whole_number(owner, what, value, least)


def as_index(owner: str, index: Any) -> int:
    try:
        return operator.index(index)
    except TypeError:
        return as_whole(owner, "an index", index)


def as_dim(owner: str, dim: Dim) -> Shape:
    if not isinstance(dim, (tuple, int)) and not (_is_number(dim) and np.ndim(dim) == 0):
        raise TypeError(f"[{owner}] expected an integer or a tuple as a shape, got {describe(dim)}")
    lengths = dim if isinstance(dim, tuple) else (dim,)
    checked = tuple([as_whole(owner, "a length", length, 0) for length in lengths]) or (1,)
    if len(checked) > MOST_AXES or math.prod(filter(None, checked)) > MOST_ELEMENTS:
        raise ValueError(
            f"[{owner}] expected at most {MOST_AXES} axes and {MOST_ELEMENTS} elements, "
            f"got shape {checked}"
        )
    return checked


def as_shape(owner: str, dim: Dim, batch_size: int) -> Shape:
    """As in DyNet, a batch size of 0 means no batch."""
    shape = (as_whole(owner, "a batch size", batch_size, 0) or 1, *as_dim(owner, dim)[::-1])
    if math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(
            f"[{owner}] expected at most {MOST_ELEMENTS} elements, got {dim_of(shape)}"
        )
    return shape


def core_axis(owner: str, d: int, shape: Shape) -> int:
    """Where DyNet's axis `d` lies in `shape`."""
    if not 0 <= (d := as_whole(owner, "an axis", d)) < len(shape) - 1:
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


def as_strides(owner: str, shape: Shape, slices: Sequence[slice]) -> list[int]:
    """The attributes of `strided`, from slices of DyNet's axes in its order and then the batch."""
    if len(slices) > len(shape):
        raise ValueError(
            f"[{owner}] expected at most {len(shape)} ranges for {dim_of(shape)}, got {len(slices)}"
        )
    lengths, strides, offset = list(shape), strides_of(shape), 0
    for d, part in enumerate(slices):
        length = shape[-1 - d]
        start = 0 if part.start is None else part.start
        stop = length if part.stop is None else part.stop
        step = 1 if part.step is None else part.step
        start, stop, step = (as_whole(owner, "a bound", each) for each in (start, stop, step))
        if not (0 <= start < stop <= length and step > 0):
            raise ValueError(
                f"[{owner}] expected 0 <= start < stop <= {length} and a positive step on axis "
                f"{d}, got {start}:{stop}:{step}"
            )
        lengths[-1 - d] = len(range(start, stop, step))
        offset += start * strides[-1 - d]
        strides[-1 - d] *= step
    return [offset, *lengths, *strides]


def listed(given: Any) -> Any:
    """A list in place of an iterable that NumPy does not look into."""
    if type(given) in (list, np.ndarray, float, int):  # Asking the abstract classes is slow.
        return given
    return list(given) if isinstance(given, Iterator | Set | ValuesView) else given


def as_floats(owner: str, given: Any) -> Array:
    """From a number, or any iterable of numbers, or lists of those."""
    given = listed(given)
    if isinstance(given, np.ndarray) and hasattr(given, "filled"):  # What is masked becomes NaN.
        given = np.ma.filled(given.astype(np.float32), np.nan)
    try:
        return as_array(owner, given, np.float32)
    except TypeError:  # NumPy holds some numbers as objects, such as fractions and huge integers.
        objects = np.array(given, object)
        if not all(map(_is_number, objects.flat)):
            raise
    return objects.astype(np.float32)


def as_number(
    owner: str, what: str, value: Any, least: float = -math.inf, most: float = math.inf
) -> float:
    """It may be infinite, if the bounds allow."""
    if type(value) in (int, float) or (_is_number(value) and np.ndim(value) == 0):
        value = float(value)
    if type(value) is float and least <= value <= most:
        return value
    return real_number(owner, what, value, least, most)


def as_rate(owner: str, rate: float) -> float:
    if type(rate) in (float, int) and 0 <= rate <= 1:
        return float(rate)
    return as_number(owner, "a probability", rate, 0, 1)


def check_list(owner: str, xs: object) -> None:
    if not isinstance(xs, list):
        raise TypeError(f"[{owner}] expected a list of expressions, got {describe(xs)}")
    if not xs:
        raise EmptyListError(f"[{owner}] expected at least one expression, got an empty list")

"""From whatever a user passes to an array of one of the core's dtypes."""

import math
import reprlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait import _core

Array: TypeAlias = NDArray[Any]

# By the core's number for them.
DTYPES: tuple[np.dtype[Any], ...] = (np.dtype(np.bool_), np.dtype(np.int64), np.dtype(np.float32))
BOOL, INT64, FLOAT32 = range(3)

_BY_KIND = {"b": BOOL, "i": INT64, "u": INT64, "f": FLOAT32}
_MOST_AXES = 8
_MOST_ELEMENTS = 2**32 - 1


def dtype_number(owner: str, dtype: Any) -> int:
    """Any float means float32, and any integer int64."""
    try:
        return _BY_KIND[np.dtype(dtype).kind]
    except (KeyError, TypeError, ValueError):
        raise TypeError(f"[{owner}] expected float32, int64 or bool, got {dtype!r}") from None


def check_size(owner: str, shape: tuple[int, ...]) -> None:
    if len(shape) > _MOST_AXES or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise ValueError(
            f"[{owner}] expected at most {_MOST_AXES} axes and {_MOST_ELEMENTS} elements, "
            f"got shape {shape}"
        )


def as_array(owner: str, data: Any, dtype: Any = None) -> Array:
    if isinstance(data, _core.Handle):
        data = data._read()  # Unlike a read by NumPy, this one is known to want only the value.
    try:
        dlpack_only = hasattr(data, "__dlpack__") and not hasattr(data, "__array__")
        array = np.from_dlpack(data) if dlpack_only else np.asarray(data)
    except ValueError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # An item could not be read.
            raise
        raise ValueError(
            f"[{owner}] expected rows of equal lengths, got {describe(data)}"
        ) from error
    if array.dtype.kind not in _BY_KIND:
        raise TypeError(f"[{owner}] expected a tensor, an array or a number, got {describe(data)}")
    check_size(owner, array.shape)
    wanted = _BY_KIND[array.dtype.kind] if dtype is None else dtype_number(owner, dtype)
    if wanted == INT64 and array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
        raise ValueError(f"[{owner}] expected integers that fit int64, got {array.max()}")
    return np.asarray(array, DTYPES[wanted], order="C")


def describe(value: object) -> str:
    return "None" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def printable(text: str) -> str:
    """`text` with control characters escaped, so that another's text cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)

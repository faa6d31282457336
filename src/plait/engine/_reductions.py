"""Reductions over any axes, from primitives that reduce one."""

from typing import Any, TypeAlias

import numpy as np

from plait import _core
from plait._base import FLOAT32, axis_number
from plait.engine._layout import reshape
from plait.engine._native import T, operation

Axes: TypeAlias = int | tuple[int, ...] | None

_PRIMITIVES = {name: operation(name) for name in ("sum", "max", "min", "argmax", "argmin")}
_cast = operation("cast", name="astype")
_OF_ALL = {name: operation(name, flatten=True) for name in _PRIMITIVES}


def axis_numbers(owner: str, axes: Axes, shape: tuple[int, ...]) -> list[int]:
    if axes is None:
        return list(range(len(shape)))
    given = axes if isinstance(axes, tuple | list) else (axes,)
    numbers = sorted(axis_number(owner, axis, shape) for axis in given)
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"[{owner}] expected each axis once, got {axes}")
    return numbers


def reduce(name: str, x: T, axes: Axes, keepdims: bool, options: dict[str, Any] | None = None) -> T:
    """`options` are NumPy's further arguments. If they ask for anything, NumPy does the work."""
    if options and needs_numpy(x, options):
        return getattr(np.asarray(x), name)(axes, keepdims=keepdims, **options)  # type: ignore[no-any-return]
    primitive = _PRIMITIVES[name]
    if axes is None:
        rank = len(x._shape)
        result = primitive(x) if rank == 1 else _OF_ALL[name](x)
        return reshape.apply((result,), *(1,) * rank) if keepdims else result
    if not isinstance(axes, tuple | list) or name.startswith("arg"):
        return primitive.apply((x,), axis=axes, keep_axis=bool(keepdims))
    for axis in reversed(axis_numbers(name, axes, x._shape)):
        x = primitive.apply((x,), axis=axis, keep_axis=bool(keepdims))
    return x


def needs_numpy(x: _core.Handle, options: dict[str, Any]) -> bool:
    return not all(_is_default(x, *option) for option in options.items())


def _is_default(x: _core.Handle, option: str, value: Any) -> bool:
    if option == "dtype":
        return value is None or (x._dtype == FLOAT32 and value == np.dtype(np.float32))
    return option == "out" and value is None


def count(owner: str, truths: T, axes: Axes, keepdims: bool) -> T:
    axis_numbers(owner, axes, truths._shape)
    return reduce(
        "sum", _cast.apply((truths,), dtype=FLOAT32), axes, keepdims
    )  # Floats are quicker.

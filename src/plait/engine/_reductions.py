"""Reductions over any axes, from primitives that reduce one."""

import math
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from plait._base import INT64, axis_number, real_number
from plait.engine._native import operation

if TYPE_CHECKING:
    from plait.engine._tensor import Tensor

Axes: TypeAlias = int | tuple[int, ...] | None

_PRIMITIVES = {name: operation(name) for name in ("sum", "max", "min", "argmax", "argmin")}
_where, _stop_gradient = operation("where"), operation("stop_gradient")
_square, _sqrt = operation("square"), operation("sqrt")


def axis_numbers(owner: str, axes: Axes, shape: tuple[int, ...]) -> list[int]:
    if axes is None:
        return list(range(len(shape)))
    given = axes if isinstance(axes, tuple | list) else (axes,)
    numbers = sorted(axis_number(owner, axis, shape) for axis in given)
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"[{owner}] expected each axis once, got {axes}")
    return numbers


def reduce(
    name: str, x: "Tensor", axes: Axes, keepdims: bool, options: dict[str, Any] | None = None
) -> "Tensor":
    """`options` are NumPy's further arguments. If they ask for anything, NumPy does the work."""
    if options and not all(_is_default(x, *option) for option in options.items()):
        return getattr(x._read(), name)(axes, keepdims=keepdims, **options)  # type: ignore[no-any-return]
    if name == "mean":
        return _mean(x, axes, keepdims)
    primitive = _PRIMITIVES[name]
    if axes is None:
        rank = len(x._shape)
        result = primitive(x if rank == 1 else x.reshape(-1))
        return result.reshape((1,) * rank) if keepdims else result
    if not isinstance(axes, tuple | list) or name.startswith("arg"):
        return primitive.apply((x,), axis=axes, keep_axis=bool(keepdims))  # type: ignore[arg-type]
    for axis in reversed(axis_numbers(name, axes, x.shape)):
        x = primitive.apply((x,), axis=axis, keep_axis=bool(keepdims))
    return x


def _is_default(x: "Tensor", option: str, value: Any) -> bool:
    if option == "dtype":
        return value is None or value == x.dtype == np.float32
    return option == "out" and value is None


def _mean(x: "Tensor", axes: Axes, keepdims: bool) -> "Tensor":
    count = math.prod(x._shape[axis] for axis in axis_numbers("mean", axes, x._shape))
    total = reduce("sum", x, axes, keepdims)
    if x._dtype == INT64:  # Their sum is exact, unless it is so large that it wraps around.
        rounded = reduce("sum", x.astype(float), axes, keepdims)
        total = _where(abs(rounded) < 2.0**62, total, rounded)
    return total / float(count)


def count(owner: str, truths: "Tensor", axes: Axes, keepdims: bool) -> "Tensor":
    axis_numbers(owner, axes, truths._shape)
    return reduce("sum", truths, axes, keepdims)


def spread(name: str, x: "Tensor", axes: Axes, keepdims: bool, ddof: float) -> "Tensor":
    """The variance, or the standard deviation."""
    numbers = tuple(axis_numbers(name, axes, x._shape))
    length = math.prod(x._shape[axis] for axis in numbers)
    freedom = max(length - real_number(name, "a ddof", ddof), 0.0)
    if x._dtype == INT64 and length:  # Large integers that lie close would round to one float.
        least = reduce("min", x, numbers, True)
        exact, rounded = x - least, x.astype(float) - least
        x = _where(rounded < 2.0**62, exact, rounded)
    deviations = x - _mean(x, numbers, True)
    if name == "var":
        return reduce("sum", _square(deviations), numbers, keepdims) / freedom
    return power_norm(deviations, 2, numbers, keepdims) / math.sqrt(freedom)


def power_norm(x: "Tensor", power: float, axes: tuple[int, ...], keepdims: bool) -> "Tensor":
    """`sum(abs(x) ** power) ** (1 / power)`, with a gradient of zero where `x` is zero."""
    sizes = abs(x * 1.0)
    if all(x._shape[axis] for axis in axes):
        # Measured in units of the dominant element, no power overflows or vanishes.
        unit = _stop_gradient(reduce("max" if power > 0 else "min", sizes, axes, True))
        unit = _where((unit > 0) & (unit < math.inf), unit, 1.0)
    else:
        unit = reduce("sum", sizes, axes, True) + 1.0
    scaled = sizes / unit
    total = reduce("sum", _square(scaled) if power == 2 else scaled**power, axes, True)
    # The root's slope is infinite at zero, so it is not taken there.
    is_zero = total == 0
    total = _where(is_zero, 1.0, total)
    root = _sqrt(total) if power == 2 else total ** (1 / power)
    result = _where(is_zero, 0.0 if power > 0 else math.inf, root) * unit
    return result if keepdims else result.squeeze(axes)

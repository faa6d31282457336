"""Slices, transposes and broadcasts, each as an offset and strides into a tensor."""

from collections.abc import Sequence
from typing import Any

from plait._base import axis_number, whole_number
from plait.engine._native import T, operation

_strided = operation("strided", name="index")
reshape = operation("reshape")


def strides_of(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def strided(x: T, offset: int, shape: Sequence[int], strides: Sequence[int]) -> T:
    return _strided.apply((x,), offset, *shape, *strides)


def as_shape(owner: str, shape: Any, least: int | None = 0) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(whole_number(owner, "a length", length, least) for length in lengths)


def transpose(x: T, axes: Sequence[int] | None) -> T:
    shape = x._shape
    order = list(reversed(range(len(shape))))
    if axes is not None:
        order = [
            axis_number("transpose", axis, shape) for axis in as_shape("transpose", axes, None)
        ]
        if sorted(order) != list(range(len(shape))):
            raise ValueError(f"[transpose] expected each axis of shape {shape} once, got {axes}")
    strides = strides_of(shape)
    return strided(x, 0, [shape[axis] for axis in order], [strides[axis] for axis in order])


def broadcast_to(x: T, shape: tuple[int, ...]) -> T:
    given = (1,) * (len(shape) - len(x._shape)) + x._shape
    if len(given) != len(shape) or any(a not in (1, b) for a, b in zip(given, shape, strict=True)):
        raise ValueError(
            f"[broadcast_to] expected a shape that {x._shape} stretches to, got {shape}"
        )
    strides = zip(given, strides_of(given), strict=True)
    return strided(x, 0, shape, [0 if length == 1 else stride for length, stride in strides])

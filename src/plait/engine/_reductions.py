"""Reductions over any axes, from primitives that reduce one."""

from typing import TYPE_CHECKING, TypeAlias

from plait._base import axis_number
from plait.engine._native import operation

if TYPE_CHECKING:
    from plait.engine._tensor import Tensor

Axes: TypeAlias = int | tuple[int, ...] | None

_PRIMITIVES = {name: operation(name) for name in ("sum", "max", "min", "argmax", "argmin")}


def axis_numbers(owner: str, axes: Axes, shape: tuple[int, ...]) -> list[int]:
    if axes is None:
        return list(range(len(shape)))
    given = axes if isinstance(axes, tuple | list) else (axes,)
    numbers = sorted(axis_number(owner, axis, shape) for axis in given)
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"[{owner}] expected each axis once, got {axes}")
    return numbers


def reduce(name: str, x: "Tensor", axes: Axes, keepdims: bool) -> "Tensor":
    primitive = _PRIMITIVES[name]
    if axes is None:
        rank = len(x._shape)
        result = primitive.apply((x if rank == 1 else x.reshape(-1),), 0, False)
        return result.reshape((1,) * rank) if keepdims else result
    if not isinstance(axes, tuple | list) or name.startswith("arg"):
        return primitive.apply((x,), axes, bool(keepdims))  # type: ignore[arg-type]
    for axis in reversed(axis_numbers(name, axes, x.shape)):
        x = primitive.apply((x,), axis, bool(keepdims))
    return x

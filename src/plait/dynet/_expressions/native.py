"""The core's operations on expressions.

DyNet is column-major with the batch last, so its ((r, c), B) is the core's (B, c, r), over the
same bytes. In this package a `dim` is in DyNet's order, and a `shape` in the core's.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from plait import _core
from plait._base import Array, describe
from plait.dynet._expressions.graph import own_graph, start_graph
from plait.ops.internal import CustomOperation

if TYPE_CHECKING:
    from plait.dynet._expressions.expression import Expression

Shape = tuple[int, ...]


def not_an_expression(owner: str, value: object) -> TypeError:
    return TypeError(f"[{owner}] expected an Expression, got {describe(value)}")


def _coerce(owner: str, value: object) -> object:
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, np.floating):
        return float(value)
    raise not_an_expression(owner, value)


frontend: "_core.Frontend[Expression]" = _core.Frontend(_coerce, own_graph, start_graph)
operation = frontend.operation

_reshape = operation("reshape")


def shape_of(owner: str, x: "Expression") -> Shape:
    if not isinstance(x, frontend.tensor_class):
        raise not_an_expression(owner, x)
    return x._shape


def dim_of(shape: Shape) -> tuple[Shape, int]:
    return shape[:0:-1], shape[0]


def view(x: "Expression", *shape: int) -> "Expression":
    return _reshape.apply((x,), *shape)


def in_graph(x: "Expression") -> "Expression":
    """`x` itself, unless it is a parameter, which belongs to no graph."""
    return x if x._graph is not None else view(x, *x._shape)


def from_core(array: Array) -> "Expression":
    """An input of the current graph, from a C-ordered array."""
    return _reshape.apply((_core.constant(frontend.tensor_class, array),), *array.shape)


def same_shape(*shapes: Shape, **settings: object) -> Shape:
    return shapes[0]


def numpy_operation(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None,
    shape: Callable[..., Sequence[int]] = same_shape,
) -> Callable[..., "Expression"]:
    """A `plait.custom_op` on expressions. As in DyNet, a NaN comes without a warning."""
    quietly = np.errstate(all="ignore")
    return CustomOperation(frontend, name, quietly(forward), backward and quietly(backward), shape)

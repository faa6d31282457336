"""The core's operations on expressions.

DyNet is column-major with the batch last, so its ((r, c), B) is the core's (B, c, r), over the
same bytes. In this package a `dim` is in DyNet's order, and a `shape` in the core's.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from plait import _core
from plait._base import Array
from plait.dynet._expressions.errors import not_an_expression
from plait.dynet._expressions.graph import frontend as frontend
from plait.dynet._expressions.graph import own_graph
from plait.engine import Graph
from plait.engine.internal import CompiledCell, leaves_of
from plait.ops.internal import CustomOperation

if TYPE_CHECKING:
    from plait.dynet._expressions.expression import Expression

Shape = tuple[int, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])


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
    return _core.input(frontend, _core.constant(frontend.tensor_class, array))


class _Composed(CompiledCell):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._own_graph = own_graph

    def _tensor_class(self) -> type[_core.Handle]:
        return frontend.tensor_class

    def _miss(
        self, key: Hashable, graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Unusual arguments, such as arrays and iterators, go to the function as they are."""
        plain = _core.Handle | int | float | str | np.generic | None
        leaves = leaves_of((args, kwargs))
        if len(leaves) <= 64 and all(isinstance(leaf, plain) for leaf in leaves):
            return super()._miss(key, graph, args, kwargs)
        return self._run_plain(args, kwargs)


def composed(function: _Function) -> _Function:
    """For an operation that is checked or put together in Python, as `plait.compile` is for a cell.

    The Python runs once for each combination of shapes and settings. Later calls are native.
    """
    return cast(_Function, _Composed(function))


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

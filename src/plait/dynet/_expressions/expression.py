"""DyNet's `Expression`. Like `Tensor`, it is a native handle to a node of a graph."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from plait import _core
from plait._base import Array, as_array, describe, pickle_hook
from plait.dynet._expressions import graph as _graph
from plait.dynet._expressions.arguments import Shape, as_floats, as_strides, listed
from plait.dynet._expressions.composed import composed
from plait.dynet._expressions.errors import IndexTypeError, OperandError
from plait.dynet._expressions.graph import cg_version, current_graph
from plait.dynet._expressions.tensor import Tensor
from plait.engine import Graph
from plait.engine.internal import shortcut

frontend: "_core.Frontend[Expression]" = _graph.frontend
operation = frontend.operation
_reshape, _strided = operation("reshape"), operation("strided")


@pickle_hook
def from_core(array: Array) -> "Expression":
    """An input of the current graph, from a C-ordered array."""
    return _core.input(frontend, _core.constant(Expression, array))


def in_graph(x: "Expression") -> "Expression":
    """`x` itself, unless it is a parameter, which belongs to no graph."""
    return x if x._graph is not None else _reshape.apply((x,), *x._shape)


def _operand(other: object) -> object:
    if not isinstance(other, (int, float, Expression)):
        raise OperandError(
            f"[Expression] expected an Expression, an int or a float as an operand, "
            f"got {describe(other)}"
        )
    return other


def _slice(x: "Expression", key: object) -> "Expression":
    if type(key) is slice:
        return _slice_rows(x, key.start, key.stop, key.step)
    slices = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(part, slice) for part in slices):
        raise IndexTypeError(f"[index] expected an int, or slices, got {describe(key)}")
    return _slice_axes(x, [(part.start, part.stop, part.step) for part in slices])


# These take the bounds, since a slice cannot be hashed before Python 3.12.
@composed
def _slice_rows(x: "Expression", *bounds: int | None) -> "Expression":
    return _strided.apply((x,), *as_strides("index", x._shape, [slice(*bounds)]))


@composed
def _slice_axes(x: "Expression", bounds: list[tuple[int | None, ...]]) -> "Expression":
    return _strided.apply((x,), *as_strides("index", x._shape, [slice(*each) for each in bounds]))


def _operator(
    name: str, native: "_core.Operation[Expression]", arity: int = 2
) -> Callable[..., "Expression"]:
    """A native operation as a method, which like any function has a name."""

    def method(*operands: object) -> "Expression":
        return native(*operands)

    method.__name__, method.__qualname__ = name, f"Expression.{name}"
    return shortcut(native, arity)(method)


_add = operation("add", batch_first=True, name="+")
_add_to = operation("add", batch_first=True, name="+", swapped=True)
_subtract = operation("subtract", batch_first=True, name="-")
_subtract_from = operation("subtract", batch_first=True, name="-", swapped=True)
_product = operation("column_affine", name="*", numbers=False)
_multiply, _negate = operation("multiply", batch_first=True, name="*"), operation("negative")
_divide = operation("divide", batch_first=True, name="/")
_divide_into = operation("divide", batch_first=True, name="/", swapped=True)
_power = operation("power", batch_first=True, name="pow")
_raise = operation("power", batch_first=True, name="pow", swapped=True)
_pick = operation("column_pick", axis=-1, wrap_negative=True, name="index")
_flatten, _total = (
    operation("reshape", shape=[-1], name="dim"),
    operation("sum", axis=0, keep_axis=True),
)

_FLOAT64 = np.dtype(np.float64)


def to_numpy(values: Array) -> Array:
    """From the core's layout to DyNet's, which shows the batch axis only if it is longer than 1."""
    return (values if len(values) > 1 else values[0]).T.astype(np.float64)


@frontend.adopt
class Expression(_core.Handle):
    """A value in a graph, computed when it is first read."""

    __array_ufunc__ = None  # So that a NumPy number on the left defers to us.

    __radd__, __rsub__ = _operator("__radd__", _add_to), _operator("__rsub__", _subtract_from)
    __rmul__, __neg__ = _operator("__rmul__", _multiply), _operator("__neg__", _negate, 1)
    __rtruediv__, __rpow__ = _operator("__rtruediv__", _divide_into), _operator("__rpow__", _raise)

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        """A placeholder, which a program replaces later. Any use of it is an error."""
        with Graph() as graph:
            node, _ = from_core(np.zeros((1, 1), np.float32))._place or (0, 0)
        placeholder = _core.tensor_at(cls, graph, node)
        graph._close("the expression is stale: Expression() is only a placeholder")
        return placeholder

    @shortcut(_add, 2)
    def __add__(self, other: "Expression | float") -> "Expression":
        return _add(self, _operand(other))

    @shortcut(_subtract, 2)
    def __sub__(self, other: "Expression | float") -> "Expression":
        return _subtract(self, _operand(other))

    @shortcut(_product, 2)
    def __mul__(self, other: "Expression | float") -> "Expression":
        if type(other) is float or type(other) is int:
            return _multiply(self, other)
        return (_product if isinstance(other, Expression) else _multiply)(self, _operand(other))

    @shortcut(_pick, 2)
    def __getitem__(self, key: int | slice | tuple[slice, ...]) -> "Expression":
        if not isinstance(key, (int, float, Expression)):
            return _slice(self, key)
        return _pick(self, int(key) if isinstance(key, bool) else key)

    def __truediv__(self, divisor: float) -> "Expression":
        if not isinstance(divisor, (int, float)):
            raise OperandError(
                f"[/] expected an int or a float, got {describe(divisor)}; cdiv divides expressions"
            )
        return _divide(self, divisor)

    def __pow__(self, exponent: "Expression | float") -> "Expression":
        if type(exponent) is float or type(exponent) is int:
            return _power(self, exponent)
        if isinstance(exponent, Expression) and exponent._size != exponent._shape[0]:
            raise ValueError(f"[pow] expected one number as the exponent, got {exponent.dim()}")
        return _power(self, _operand(exponent))

    def __repr__(self) -> str:
        return f"expression {(self._place or (0,))[0]}/{cg_version()}"

    def __reduce__(self) -> tuple[Any, ...]:
        """An expression is unpickled as an input that has the same value."""
        return from_core, (self._read(),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @shortcut(_core.dim)
    def dim(self) -> tuple[Shape, int]:
        """The shape, and the size of the batch."""
        return _core.dim(self)

    @shortcut(_core.compute)
    def forward(self, recalculate: bool = False) -> None:
        """Compute the value. With `recalculate`, first forget every value in the graph."""
        if recalculate:
            (self._graph or current_graph())._forget()
        _core.compute(self)

    def npvalue(self, recalculate: bool = False) -> Array:
        if recalculate:
            self.forward(True)
        shape = self._shape
        dim = shape[:0:-1] if shape[0] == 1 else shape[::-1]
        _core.read_doubles(self, values := np.empty(dim, _FLOAT64, "F"))
        return values

    @shortcut(_core.read_number)
    def scalar_value(self, recalculate: bool = False) -> float:
        if self._size != 1:
            raise ValueError(f"[scalar_value] expected one number, got {self.dim()}")
        if recalculate:
            self.forward(True)
        return _core.read_number(self)

    @shortcut(_core.read_list)
    def vec_value(self, recalculate: bool = False) -> list[float]:
        """Every element, column by column, with the members of a batch end to end."""
        if recalculate:
            self.forward(True)
        return _core.read_list(self)

    @shortcut(_core.read_number_or_list)
    def value(self, recalculate: bool = False) -> Any:
        """An array if there are two axes or more; else a float for one number; else a list."""
        if recalculate:
            self.forward(True)
        return self.npvalue() if len(self._shape) > 2 else _core.read_number_or_list(self)

    def tensor_value(self, recalculate: bool = False) -> Tensor:
        return Tensor(self.npvalue(recalculate))

    def set(self, value: Any) -> None:
        """Give an input new values, or a lookup new indices. The graph is computed afresh."""
        value = listed(value)
        values = as_floats("set", value)
        try:
            _core.set_input(self, as_array("set", values.T))
        except TypeError:  # Only the core knows that this is a lookup, which takes indices.
            _core.set_input(self, as_array("set", np.asarray(value).astype(np.int64)))

    @shortcut(_core.accumulate)
    def backward(self, full: bool = False) -> None:
        """Add the gradients of this scalar to those that the next `update` will apply.

        With `full`, `gradient` also works for expressions that depend on no parameter.
        """
        if self._size != 1:
            raise ValueError(
                f"[backward] expected one number in a batch of 1, got {self.dim()}; "
                "use sum_elems or sum_batches first"
            )
        _core.accumulate(in_graph(self), bool(full))

    def gradient(self) -> Array:
        """The gradient of the latest `backward`'s loss with respect to this expression."""
        loss, full = latest_loss(self)
        if not full and not _depends_on_parameters(self):
            return to_numpy(np.zeros(self._shape))
        _, (found,), _ = _core.backward(
            Expression, "gradient", [loss], [None], [self], parameters=False
        )
        return to_numpy(found._read())


def _depends_on_parameters(x: Expression) -> bool:
    return bool(_core.backward(Expression, "gradient", [_total(_flatten(x))], [None], [])[0])


def latest_loss(x: Expression) -> tuple[Expression, bool]:
    dim = x.dim()
    found = _core.latest_loss(Expression, x._graph or current_graph())
    if found is None:
        raise RuntimeError(f"[gradient] expected backward() to come first, for {dim}")
    return found

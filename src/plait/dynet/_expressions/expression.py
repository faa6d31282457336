"""DyNet's `Expression`. Like `Tensor`, it is a native handle to a node of a graph."""

import array
import contextlib
from typing import Any, NoReturn, Self

import numpy as np

from plait import _core
from plait._base import Array, as_array, describe
from plait.dynet._expressions.errors import IndexTypeError, OperandError
from plait.dynet._expressions.graph import current_graph, graph_version, last_backward
from plait.dynet._expressions.layout import sliced
from plait.dynet._expressions.native import (
    Shape,
    from_core,
    frontend,
    in_graph,
    operation,
)
from plait.dynet._expressions.pending import add_gradients_of
from plait.dynet._expressions.tensor import Tensor


def _refuse_operand(x: "Expression", other: object) -> NoReturn:
    raise OperandError(
        f"[Expression] expected an Expression, an int or a float as an operand, "
        f"got {describe(other)}"
    )


def _slice(x: "Expression", key: object) -> "Expression":
    slices = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(part, slice) for part in slices):
        raise IndexTypeError(f"[index] expected an int, or slices, got {describe(key)}")
    return sliced("index", x, slices)


_scale = operation("multiply", batch_first=True, name="*", otherwise=_refuse_operand)
_divide = operation("divide", batch_first=True, name="/")
_power = operation("power", batch_first=True, name="pow", otherwise=_refuse_operand)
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

    __add__ = operation("add", batch_first=True, name="+", otherwise=_refuse_operand)
    __radd__ = operation("add", batch_first=True, name="+", swapped=True)
    __sub__ = operation("subtract", batch_first=True, name="-", otherwise=_refuse_operand)
    __rsub__ = operation("subtract", batch_first=True, name="-", swapped=True)
    __mul__ = operation("column_affine", name="*", numbers=False, otherwise=_scale)
    __rmul__ = operation("multiply", batch_first=True, name="*")
    __rtruediv__ = operation("divide", batch_first=True, name="/", swapped=True)
    __rpow__ = operation("power", batch_first=True, name="pow", swapped=True)
    __neg__ = operation("negative")
    __getitem__ = operation(
        "column_pick", axis=-1, wrap_negative=True, name="index", otherwise=_slice
    )

    def __truediv__(self, divisor: float) -> "Expression":
        if not isinstance(divisor, int | float):
            raise OperandError(
                f"[/] expected an int or a float, got {describe(divisor)}; cdiv divides expressions"
            )
        return _divide(self, divisor)

    def __pow__(self, exponent: "Expression | float") -> "Expression":
        if isinstance(exponent, Expression) and exponent._size != exponent._shape[0]:
            raise ValueError(f"[pow] expected one number as the exponent, got {exponent.dim()}")
        return _power(self, exponent)

    def __repr__(self) -> str:
        return f"expression {(self._place or (0,))[0]}/{graph_version()}"

    def __reduce__(self) -> tuple[Any, ...]:
        """An expression is unpickled as an input that has the same value."""
        return from_core, (self._read(),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def dim(self) -> tuple[Shape, int]:
        """The shape, and the size of the batch."""
        shape = self._shape
        if self._graph is not None:
            _flatten(self)  # It raises if the expression is stale.
        return shape[:0:-1], shape[0]

    def forward(self, recalculate: bool = False) -> None:
        """Compute the value. With `recalculate`, first forget every value in the graph."""
        if recalculate:
            (self._graph or current_graph())._forget()
        self._read()

    def npvalue(self, recalculate: bool = False) -> Array:
        if recalculate:
            self.forward(True)
        shape = self._shape
        dim = shape[:0:-1] if shape[0] == 1 else shape[::-1]
        return np.ndarray(dim, _FLOAT64, self._doubles(), 0, None, "F")

    def scalar_value(self, recalculate: bool = False) -> float:
        if self._size != 1:
            raise ValueError(f"[scalar_value] expected one number, got {self.dim()}")
        if recalculate:
            self.forward(True)
        return float(self._item())

    def vec_value(self, recalculate: bool = False) -> list[float]:
        """Every element, column by column, with the members of a batch end to end."""
        if recalculate:
            self.forward(True)
        return array.array("d", self._doubles()).tolist()

    def value(self, recalculate: bool = False) -> Any:
        """An array if there are two axes or more; else a float for one number; else a list."""
        if recalculate:
            self.forward(True)
        if len(self._shape) > 2:
            return self.npvalue()
        return self._item() if self._size == 1 else self.vec_value()

    def tensor_value(self, recalculate: bool = False) -> Tensor:
        return Tensor(self.npvalue(recalculate))

    def set(self, value: Any) -> None:
        """Give an input new values, or a lookup new indices. The graph is computed afresh."""
        given = as_array("set", value)
        if given.dtype == np.int64:
            with contextlib.suppress(ValueError):  # If this fails they are values, not indices.
                return _core.set_input(self, given)
        _core.set_input(self, as_array("set", given.T, np.float32))

    def backward(self, full: bool = False) -> None:
        """Add the gradients of this scalar to those that the next `update` will apply.

        With `full`, `gradient` also works for expressions that depend on no parameter.
        """
        loss = in_graph(self)
        if loss._size != 1:
            raise ValueError(
                f"[backward] expected one number in a batch of 1, got {loss.dim()}; "
                "use sum_elems or sum_batches first"
            )
        add_gradients_of(loss)
        last_backward.set((loss, full))

    def gradient(self) -> Array:
        """The gradient of the latest `backward`'s loss with respect to this expression."""
        loss, full = latest_loss(self)
        if not full and not _depends_on_parameters(self):
            return to_numpy(np.zeros(self._shape))
        _, (found,) = _core.backward(
            Expression, "gradient", [loss], [None], [self], parameters=False
        )
        return to_numpy(found._read())


def _depends_on_parameters(x: Expression) -> bool:
    return bool(_core.backward(Expression, "gradient", [_total(_flatten(x))], [None], [])[0])


def latest_loss(x: Expression) -> tuple[Expression, bool]:
    dim = x.dim()
    found: tuple[Expression, bool] | None = last_backward.get()
    if found is None or found[0]._graph is not (x._graph or current_graph()):
        raise RuntimeError(f"[gradient] expected backward() to come first, for {dim}")
    return found

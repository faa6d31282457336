"""The native API's way into the core."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from plait import _core
from plait._base import as_array, describe

if TYPE_CHECKING:
    from plait.engine._tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LISTS = (list, tuple, range)


def _coerce(operation: str, value: Any) -> object:
    if type(value) in (float, int, bool):
        return value
    if isinstance(value, np.floating):
        return np.float64(value)  # The core takes it as a float, and can tell that it is NumPy's.
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    return as_tensor(operation, value)


frontend: "_core.Frontend[Tensor]" = _core.Frontend(_coerce)
operation = frontend.operation


def as_tensor(owner: str, value: Any) -> "Tensor":
    """`value` itself if it is a tensor, and otherwise a constant made from it."""
    if isinstance(value, frontend.tensor_class):
        return value
    if isinstance(value, _core.Handle):
        raise TypeError(f"[{owner}] expected a tensor, got {describe(value)}")
    if isinstance(value, list | tuple) and any(isinstance(v, _core.Handle) for v in value):
        # Reading them into a constant would silently cut their gradients off.
        raise TypeError(f"[{owner}] expected a tensor, got a list of them; join them with stack")
    return _core.constant(frontend.tensor_class, as_array(owner, value))


def as_indices(owner: str, value: Any) -> "Tensor":
    """As `as_tensor`, but quick for a list of integers, which an empty list is taken to be."""
    if isinstance(value, _LISTS):
        if (indices := _core.integers(frontend.tensor_class, value)) is not None:
            return indices
        if set(map(type, value)) == {int}:
            raise IndexError(f"[{owner}] expected integers that fit int64, got {describe(value)}")
    return as_tensor(owner, value)


def shortcut(
    operation: "_core.Operation[Any]", arity: int = 1, first_class: type | None = None
) -> Callable[[_Function], _Function]:
    """A decorator that spares a hot function its Python frame, when given `arity` operands.

    That call goes straight to the operation. Any other, and any that the operation refuses, runs
    the function as written, which therefore must do all that the operation does. With
    `first_class`, so does a call whose first operand is of any other class.
    """
    return lambda function: _core.shortcut(
        operation, function, arity, False, (), False, first_class
    )


def native_shortcut(native: Callable[[Any], Any]) -> Callable[[_Function], _Function]:
    """A shortcut to a function of the core, which may decline by giving `NotImplemented`."""
    return lambda function: _core.native_shortcut(native, function)


def list_shortcut(
    operation: "_core.Operation[Any]", order: Sequence[int] = (), one_batch: bool = False
) -> Callable[[_Function], _Function]:
    """A shortcut for a call with one list: of any number of operands, or those `order` picks.

    With `one_batch`, it is tried only on operands that agree in rank and in their first axis. That
    spares the function's other calls the cost of a native exception.
    """
    return lambda function: _core.shortcut(operation, function, len(order), True, order, one_batch)


def layer_shortcut(
    operation: "_core.Operation[Any]", *operands: int | str
) -> Callable[[_Function], _Function]:
    """A shortcut for a method of one argument, `1`, whose other operands are named attributes."""
    return lambda function: _core.shortcut(operation, function, 2, False, operands)

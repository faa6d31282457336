"""Decorators that spare the commonest call of a hot function its Python frame.

That call goes straight to the operation. Any other, and any that the operation refuses, runs the
function as written, which therefore must do all that the operation does.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from plait import _core

_Function = TypeVar("_Function", bound=Callable[..., Any])


def shortcut(operation: "_core.Operation[Any]", arity: int = 1) -> Callable[[_Function], _Function]:
    """For a call with just `arity` positional arguments, which are the operands."""
    return lambda function: _core.shortcut(operation, function, arity, False, ())


def list_shortcut(
    operation: "_core.Operation[Any]", order: Sequence[int] = (), one_batch: bool = False
) -> Callable[[_Function], _Function]:
    """For a call with one list: of any number of operands, or of those that `order` picks.

    With `one_batch`, it is tried only on operands that agree in rank and in their first axis. That
    spares the function's other calls the cost of a native exception.
    """
    return lambda function: _core.shortcut(operation, function, len(order), True, order, one_batch)


def layer_shortcut(
    operation: "_core.Operation[Any]", *operands: int | str
) -> Callable[[_Function], _Function]:
    """For a method of one argument, `1`, whose other operands are the attributes named."""
    return lambda function: _core.shortcut(operation, function, 2, False, operands)

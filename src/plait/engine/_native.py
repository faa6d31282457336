"""The native API's way into the core."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from plait import _core
from plait._base import as_array, describe
from plait.engine._numpy_results import how_computed

# A `Tensor`. That class is built on the files that use this, so they take it for a plain handle.
T = TypeVar("T", bound=_core.Handle)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_LISTS = (list, tuple, range)


def _coerce(operation: str, value: Any) -> object:
    if type(value) in (float, int, bool):
        return value
    if isinstance(value, np.floating) and not how_computed(value):
        return np.float64(value)  # The core takes it as a float, and can tell that it is NumPy's.
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    return as_tensor(operation, value)


class _Operation(Protocol):
    def __call__(self, x: T, /, *others: object) -> T: ...
    def apply(self, operands: tuple[T, *tuple[object, ...]], /, *given: Any, **named: Any) -> T: ...


frontend: "_core.Frontend[Any]" = _core.Frontend(_coerce)
operation: Callable[..., _Operation] = frontend.operation


def as_tensor(owner: str, value: Any) -> Any:
    """`value` itself if it is a tensor, and otherwise a constant made from it."""
    if isinstance(value, frontend.tensor_class):
        return value
    if isinstance(value, _core.Handle):
        raise TypeError(f"[{owner}] expected a tensor, got {describe(value)}")
    if isinstance(value, list | tuple) and any(isinstance(v, _core.Handle) for v in value):
        # Reading them into a constant would silently cut their gradients off.
        raise TypeError(f"[{owner}] expected a tensor, got a list of them; join them with stack")
    if how := how_computed(value):
        return _core.cut_constant(frontend.tensor_class, as_array(owner, value), how)
    return _core.constant(frontend.tensor_class, as_array(owner, value))


def as_indices(owner: str, value: Any) -> Any:
    """As `as_tensor`, but quick for a list of integers, which an empty list is taken to be."""
    if isinstance(value, _LISTS):
        if (indices := _core.integers(frontend.tensor_class, value)) is not None:
            return indices
        if set(map(type, value)) == {int}:
            raise IndexError(f"[{owner}] expected integers that fit int64, got {describe(value)}")
    return as_tensor(owner, value)


def shortcut(
    target: Callable[..., Any],
    takes: int | type[list[Any]] = 1,
    *,
    picks: Sequence[int | str] = (),
    one_batch: bool = False,
    first_class: type | None = None,
) -> Callable[[_Function], _Function]:
    """A decorator that spares a hot function its Python frame, by going straight to `target`.

    Any other call, and any that the target refuses, runs the function as written, which therefore
    must do all that the target does.

    Args:
        target: An operation, or a function of the core that refuses a call by giving
            `NotImplemented`.
        takes: How many arguments such a call has, or `list` for one list of them.
        picks: The operands, if they are not just the arguments. Each is an argument's position, or
            the name of an attribute of the first argument.
        one_batch: Try only operands that agree in rank and in their first axis. That spares the
            function's other calls the cost of a native exception.
        first_class: Try only a call whose first argument is of just this class.
    """
    arity = takes if isinstance(takes, int) else len(picks)
    return lambda function: _core.shortcut(
        target, function, arity, takes is list, picks, one_batch, first_class
    )

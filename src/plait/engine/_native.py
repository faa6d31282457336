"""The native API's way into the core."""

from typing import TYPE_CHECKING, Any

import numpy as np

from plait import _core
from plait._base import as_array, describe

if TYPE_CHECKING:
    from plait.engine._tensor import Tensor

_LISTS = (list, tuple, range)


def _coerce(operation: str, value: Any) -> object:
    if type(value) in (float, int, bool):
        return value
    if isinstance(value, np.floating | np.integer | np.bool_):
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

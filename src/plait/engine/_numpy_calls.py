"""What happens when one of NumPy's functions is given a tensor."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from plait import _core
from plait.engine._debugging import calling_frames
from plait.engine._graph import graph_for

# NumPy would call the tensor's method of the same name, and so return a tensor.
_READ_FIRST = {np.all, np.any, np.cumsum, np.squeeze, np.std, np.var}
_USE_ONLY_THE_SHAPE = {np.empty_like, np.full_like, np.ones_like, np.zeros_like}
_warned: set[tuple[str, int, str]] = set()


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = [*args, *kwargs.values()]
    if function in _READ_FIRST:
        args, kwargs = tuple(map(_read, args)), {key: _read(x) for key, x in kwargs.items()}
    result = np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)
    if function not in _USE_ONLY_THE_SHAPE:
        warn_if_cut(function.__name__, given, result)
    return result


def _read(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, _core.Handle) else value


def warn_if_cut(name: str, arguments: Iterable[Any], result: Any) -> None:
    """Warns, once for a line, if a NumPy function made floats of what is being trained."""
    graph = graph_for()
    if graph is None or not (graph.train and graph._allows_gradients):
        return
    if not (_holds(result, _is_float_array) and _holds(arguments, _carries_gradient)):
        return
    frames = calling_frames()
    place = frames[-1].f_code.co_filename, frames[-1].f_lineno, name
    if place not in _warned:
        _warned.add(place)
        warnings.warn(
            f"[{name}] NumPy has read a tensor that is being trained, so no gradient flows through "
            "its result; use plait's operations, or pass x.numpy() if that is what you mean",
            stacklevel=len(frames),
        )


def _holds(value: Any, wanted: Callable[[Any], bool]) -> bool:
    if isinstance(value, list | tuple):
        return any(_holds(item, wanted) for item in value)
    return wanted(value)


def _is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"


def _carries_gradient(value: Any) -> bool:
    if not isinstance(value, _core.Handle):
        return False
    if value._is_parameter:
        return _core.requires_grad(value)
    return value._graph is graph_for() and value._needs_gradient

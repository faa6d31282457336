"""`plait.recompute`. The core frees the values and computes them again, so no Python runs twice."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

from plait import _core
from plait._base import describe
from plait.engine._compile import Untraceable, Wrapper, leaves_of
from plait.engine._graph import graph_for

_Function = TypeVar("_Function", bound=Callable[..., Any])


def recompute(block: _Function) -> _Function:
    """`block`, whose inner values are freed once used, and computed again by the backward pass.

    That costs a second forward pass, and saves the memory of all but the block's results. It gives
    the same values and gradients, with the same random draws, and batches as before.

    It takes a function, a method or a module. A module's parameters keep their names.

    It keeps tensors that you still hold, integers, a table's rows, the results of custom
    operations, and work on parameters alone. A graph with `check_finite=True` keeps everything. To
    compile as well, write `recompute(compile(block))`, since a compiled function that calls a
    recomputed one runs as plain Python.
    """
    if not callable(block):
        raise TypeError(f"[recompute] expected a function or a module, got {describe(block)}")
    return cast(_Function, block if isinstance(block, Recomputed) else Recomputed(block))


class Recomputed(Wrapper):
    def __init__(self, block: Callable[..., Any]) -> None:
        functools.update_wrapper(self, block, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        graph = graph_for(next(iter(_in_graphs([*args, *kwargs.values()])), None))
        if graph is not None and graph._is_trace:
            raise Untraceable("it uses plait.recompute; compile the block, and recompute that")
        if graph is None or not graph._allows_gradients:
            return self.__wrapped__(*args, **kwargs)
        first = graph._length()
        result = self.__wrapped__(*args, **kwargs)
        graph._recompute(first, [x for x in _in_graphs(leaves_of(result)) if x._graph is graph])
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and inspect.isfunction(inspect.unwrap(self))
        return types.MethodType(self, instance) if is_method else self

    def __repr__(self) -> str:
        return f"<recomputed {self.__wrapped__!r}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._own_name() or (recompute, (self.__wrapped__,))


def _in_graphs(values: list[Any]) -> list[_core.Handle]:
    return [x for x in values if isinstance(x, _core.Handle) and x._graph is not None]

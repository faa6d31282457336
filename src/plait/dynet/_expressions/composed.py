"""Operations that are checked or put together in Python, and yet recorded in one native call."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np

from plait import _core
from plait.dynet._expressions.graph import frontend, own_graph
from plait.engine import Graph
from plait.engine.internal import CompiledCell, leaves_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Composed(CompiledCell):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._own_graph = own_graph

    def _tensor_class(self) -> type[_core.Handle]:
        return frontend.tensor_class

    def _miss(
        self,
        keys: tuple[Hashable, Hashable],
        graph: Graph,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Unusual arguments, such as arrays and iterators, go to the function as they are."""
        plain = _core.Handle | int | float | str | np.generic | None
        leaves = leaves_of((args, kwargs))
        if len(leaves) <= 64 and all(isinstance(leaf, plain) for leaf in leaves):
            return super()._miss(keys, graph, args, kwargs)
        return self._run_plain(args, kwargs)


def composed(function: _Function) -> _Function:
    """The Python runs once for each combination of shapes and settings."""
    return cast(_Function, _Composed(function))

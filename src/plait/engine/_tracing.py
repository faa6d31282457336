"""Running a function on placeholders, to learn what it records."""

import functools
import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from plait import _core
from plait._base import INT64
from plait.engine._graph import Graph

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PASS_IT = "[compile] a tensor of the caller's graph must be passed in as an argument"


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `function` applied to all that is in its lists, tuples and dicts."""
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) is list or isinstance(value, tuple):
        items = [map_leaves(function, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return function(value)


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


class _Trace(Graph):
    """Its inputs are placeholders, and so are the keys of its random draws."""

    _is_trace = True

    def __init__(self, train: bool, tensor_class: type[_core.Handle]) -> None:
        # With a seed of its own, it leaves the draws of other graphs as they would have been.
        super().__init__(train=train, grad=False, seed=0)
        _core.mark_as_trace(self)
        self._tensor_class = tensor_class
        self.keys: list[_core.Handle] = []

    def _draw_key(self) -> Any:
        self.keys.append(_core.placeholder(self._tensor_class, self, (), INT64))
        return self.keys[-1]

    def _refuse_read(self) -> NoReturn:
        stack = traceback.extract_stack()
        frame = next((f for f in reversed(stack) if not f.filename.startswith(_PACKAGE)), stack[0])
        raise _core.GraphError(
            f"[compile] expected no value to be read inside a compiled function, got a read at "
            f"{frame.filename}, line {frame.lineno}{f': {frame.line}' if frame.line else ''}; "
            "use plait.where to choose between values, or read outside the function"
        )


@dataclass
class _Output:
    position: int


def trace(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    train: bool,
    tensor_class: type[_core.Handle],
) -> tuple[_core.Traced, list[object]]:
    """Gives the trace, and the classes among the arguments, whose addresses its key holds."""
    leaves = leaves_of((args, kwargs))
    data = [leaf for leaf in leaves if isinstance(leaf, _core.Handle) and not leaf._is_parameter]
    graph = _Trace(train, type(data[0]) if data else tensor_class)
    tensors: list[_core.Handle] = []

    def stand_in(value: Any) -> Any:
        if isinstance(value, _core.Handle):
            if not value._is_parameter:
                value = _core.placeholder(type(value), graph, value._shape, value._dtype)
            tensors.append(value)
        return value

    try:
        args, kwargs = map_leaves(stand_in, (args, kwargs))
        with graph:
            outputs, assemble = _take_apart(function(*args, **kwargs), graph)
        traced = _core.Traced(graph, tensors, graph.keys, outputs, assemble)
        return traced, list({type(leaf) for leaf in leaves})
    except _core.GraphError as error:
        if "tensors of two" in str(error):
            error.add_note(_PASS_IT)
        raise
    finally:
        graph.keys = []
        graph._close(
            "the tensor was made inside a compiled function; return it to use it outside, "
            "alone or in a list, tuple or dict, and not in another object"
        )


def _take_apart(result: Any, graph: Graph) -> tuple[list[_core.Handle], Any]:
    """The result's tensors, and what `_core.Traced` takes to put them together again."""
    outputs: list[_core.Handle] = []

    def numbered(value: Any) -> Any:
        if not isinstance(value, _core.Handle) or value._graph is None:
            return value
        if value._graph is not graph:
            raise _core.GraphError(_PASS_IT)
        outputs.append(value)
        return _Output(len(outputs) - 1)

    template = map_leaves(numbered, result)
    if len(outputs) == 1 and result is outputs[0]:
        return outputs, None
    if type(result) is tuple and list(map(id, result)) == list(map(id, outputs)):
        return outputs, tuple
    return outputs, functools.partial(_put_together, template)


def _put_together(template: Any, outputs: Sequence[_core.Handle]) -> Any:
    return map_leaves(lambda v: outputs[v.position] if type(v) is _Output else v, template)

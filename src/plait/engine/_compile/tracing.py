"""Running a function on placeholders, to learn what it records."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from plait import _core
from plait._base import INT64, as_array
from plait.engine._compile.bytecode import Untraceable
from plait.engine._compile.purity import is_atom
from plait.engine._graph import Graph
from plait.engine._tensor import Tensor


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `function` applied to all that is in its lists, tuples and dicts, keys too."""
    if type(value) is dict:
        return dict(map_leaves(function, list(value.items())))
    if type(value) is list:
        return [map_leaves(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [map_leaves(function, item) for item in value])
    return function(value)


def leaves_of(value: Any, containers: list[Any] | None = None) -> list[Any]:
    """What `map_leaves` would visit, in its order. What holds them is added to `containers`."""
    if type(value) not in (dict, list) and not isinstance(value, tuple):
        return [value]
    if containers is not None:
        containers.append(value)
    items = value.items() if type(value) is dict else value
    return [leaf for item in items for leaf in leaves_of(item, containers)]


def once_each(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For `map_leaves`, so that a value which occurs twice is still one value afterwards."""
    results: dict[int, Any] = {}

    def remembering(value: Any) -> Any:
        if id(value) not in results:
            results[id(value)] = function(value)
        return results[id(value)]

    return remembering


def _refuse_numpy(*_: object) -> NoReturn:
    raise Untraceable("it computes with a NumPy array that is an argument")


def _beside_a_tensor(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def operator(self: Tensor, other: object) -> Any:
        is_tensor = isinstance(other, Tensor) and not isinstance(other, ArrayArgument)
        return method(self, other) if is_tensor else _refuse_numpy()

    return operator


class ArrayArgument(Tensor):
    """Stands for a NumPy array. It can be an operand of plait, but cannot do NumPy's work."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        is_shared = name.startswith("_") or name in ("shape", "ndim", "size")
        return super().__getattribute__(name) if is_shared else _refuse_numpy()

    @classmethod
    def replace(cls, value: object) -> object:
        is_array = type(value) is np.ndarray
        return _core.constant(cls, as_array("compile", value)) if is_array else value


for _name in ("neg", "pos", "abs", "invert", "getitem", "iter"):
    setattr(ArrayArgument, f"__{_name}__", _refuse_numpy)
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or lt gt le ge eq ne"
for _name in _OPERATORS.split():
    for _method in {f"__{_name}__", f"__r{_name}__"}.intersection(dir(Tensor)):
        setattr(ArrayArgument, _method, _beside_a_tensor(getattr(Tensor, _method)))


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


@dataclass(frozen=True)
class _Output:
    position: int


def trace(
    function: Callable[..., Any],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    train: bool,
    tensor_class: type[_core.Handle],
    guard: _core.Guard | None,
) -> _core.Traced:
    """`tensor_class` is for the keys of random draws, if no argument is a tensor."""
    data = [x for x in leaves_of(arguments) if isinstance(x, _core.Handle) and not x._is_parameter]
    graph = _Trace(train, type(data[0]) if data else tensor_class)

    def stand_in(value: Any) -> Any:
        value = ArrayArgument.replace(value)
        if isinstance(value, _core.Handle) and not value._is_parameter:
            return _core.placeholder(type(value), graph, value._shape, value._dtype)
        return value

    try:
        args, kwargs = stand_ins = map_leaves(once_each(stand_in), arguments)
        tensors = [leaf for leaf in leaves_of(stand_ins) if isinstance(leaf, _core.Handle)]
        with graph:
            outputs, assemble = _take_apart(function(*args, **kwargs), graph)
        return _core.Traced(graph, tensors, graph.keys, outputs, assemble, guard)
    finally:
        graph.keys = []
        graph._close("the tensor was made while a compiled function was being traced")


def _take_apart(result: Any, graph: Graph) -> tuple[list[_core.Handle], Any]:
    """The result's tensors, and what `_core.Traced` takes to put them together again."""
    outputs: list[_core.Handle] = []

    def numbered(value: Any) -> Any:
        if not isinstance(value, _core.Handle):
            if not is_atom(value):
                raise Untraceable(f"it returns a {type(value).__name__}")
            return value
        if value._graph is not graph or type(value) is ArrayArgument:
            raise Untraceable("it returns a tensor that it has not computed")
        outputs.append(value)
        return _Output(len(outputs) - 1)

    template = map_leaves(once_each(numbered), result)
    if len(outputs) == 1 and result is outputs[0]:
        return outputs, None
    if type(result) is tuple and list(map(id, result)) == list(map(id, outputs)):
        return outputs, tuple
    return outputs, functools.partial(_put_together, template)


def _put_together(template: Any, outputs: Sequence[_core.Handle]) -> Any:
    return map_leaves(lambda v: outputs[v.position] if type(v) is _Output else v, template)

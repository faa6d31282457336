"""When to trace a function, and how long a trace is kept."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

import numpy as np

from plait import _core
from plait._base import describe
from plait.engine._compile.bytecode import Untraceable
from plait.engine._compile.dependencies import Dependencies, is_data
from plait.engine._compile.purity import is_atom, is_pure
from plait.engine._compile.tracing import ArrayArgument, leaves_of, map_leaves, once_each, trace
from plait.engine._compile.wrapper import Wrapper
from plait.engine._graph import Graph
from plait.engine._tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]
Keys = tuple[Hashable, Hashable]  # Of a call: for just its lengths, and for any.

# Tracing costs some hundreds of calls. After its first traces, a function must earn each new one.
_CALLS_PER_TRACE = 512
_MOST_TRACES = 8192
# What an operation in Python costs, in checks of one object.
_CHECKS_PER_STEP, _FREE_CHECKS = 32, 64


def compile(function: _Function) -> _Function:
    """`function`, traced once for each kind of input, and then recorded in one native call.

    It always gives what the function gives, and is worth most on a small one that is called very
    often, such as the cell of a tree. It also works on a method and on a module.

    Each call checks that all the Python values which the function can read are as they were when
    it was traced, and traces it again if not. A function that a trace cannot stand for, such as one
    that reads a tensor's value or has a side effect, runs as plain Python. Its `repr` says why.

    It also runs as plain Python outside a graph, and when it is given more than 256 tensors. After
    its first 128 traces it gets a new one only for every 512 calls, so a setting or a shape that
    changes at every call does not cause endless tracing.
    """
    if not callable(function):
        raise TypeError(f"[compile] expected a function, got {describe(function)}")
    return cast(_Function, function if isinstance(function, Compiled) else Compiled(function))


class Compiled(_core.TraceCache, Wrapper):
    """The core looks each call up in `_traces`, where None means that it runs as plain Python."""

    _free_traces = 128

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        functools.update_wrapper(self, function, updated=())
        # By key: references to the objects whose end is that of the trace.
        self._lifelines: dict[Hashable, list[weakref.ref[Any]]] = {}
        self._attempts = 0
        self._converts_arrays = True
        self._why_plain: str | None = None

    def _run_plain(self, args: _Args, kwargs: _Kwargs) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def _convert(self, args: _Args, kwargs: _Kwargs) -> Any:
        """For a call with an argument that no key can hold, such as a NumPy array."""
        stand_ins = args, kwargs
        if self._converts_arrays:
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                stand_ins = map_leaves(once_each(ArrayArgument.replace), (args, kwargs))
        return self._call_as(*stand_ins, args, kwargs)

    def _miss(self, keys: Keys, graph: Graph, args: _Args, kwargs: _Kwargs) -> Any:
        """The function runs as it is, which also shows whether it reads values or has effects."""
        # A key holds what it compares by value, and a bound method would keep its model alive.
        by_value = keys[0] if isinstance(keys[0], tuple) else ()
        if not (all(is_atom(each) or is_pure(each) for each in by_value) and self._may_trace()):
            return self._run_plain(args, kwargs)
        containers: list[Any] = []
        leaves = leaves_of((args, kwargs), containers)
        try:
            dependencies = _find_dependencies(self.__wrapped__, args, leaves, containers)
            guard = dependencies.guard()
        except Exception as error:
            self._refuse(keys, leaves, error)
            dependencies = None
        if dependencies is None:
            return self._run_plain(args, kwargs)

        contents, reads = _contents_of(containers), _core.count_reads()
        result = self._run_plain(args, kwargs)
        try:
            if _core.count_reads() != reads:
                raise Untraceable("it reads a value")
            if not (guard.holds() and _are_same(contents, _contents_of(containers))):
                raise Untraceable("it changes a list, a dict or an array")
            traced = trace(self.__wrapped__, (args, kwargs), graph.train, Tensor, guard)
            if len(dependencies) > _FREE_CHECKS + _CHECKS_PER_STEP * traced.steps:
                raise Untraceable("it can reach so many objects that checking them would be slower")
        except Exception as error:
            self._refuse(keys, leaves, error)
        else:
            self._keep(keys, traced, [*leaves, *dependencies.objects()])
        return result

    def _may_trace(self) -> bool:
        if self._attempts >= self._free_traces + self._calls // _CALLS_PER_TRACE:
            return False
        self._attempts += 1
        return True

    def _refuse(self, keys: Keys, leaves: list[Any], reason: Exception) -> None:
        self._why_plain = str(reason)
        self._converts_arrays &= np.ndarray not in map(type, leaves)
        self._keep(keys, None, leaves)

    def _keep(self, keys: Keys, traced: _core.Traced | None, used: Iterable[object]) -> None:
        key = keys[traced is not None and traced.serves_any_lengths]
        forget = functools.partial(_forget, weakref.ref(self), key)
        lifelines = [
            weakref.ref(each, forget)
            for each in used
            if type(each).__weakrefoffset__ and not is_data(each)
        ]
        if len(self._traces) >= _MOST_TRACES:
            self._forget(next(iter(self._traces.copy())))
        self._lifelines[key], self._traces[key] = lifelines, traced

    def _forget(self, key: Hashable) -> None:
        self._traces.pop(key, None)
        self._lifelines.pop(key, None)

    def __repr__(self) -> str:
        note = f", which has run as plain Python: {self._why_plain}" if self._why_plain else ""
        return f"<compiled {self.__wrapped__!r}{note}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Traces are left out."""
        return self._own_name() or (compile, (self.__wrapped__,))


class CompiledCell(Compiled):
    """One of plait's own functions, which depends on its arguments alone and so needs no guard.

    Its `_scan` runs a whole sequence.
    """

    _free_traces = _MOST_TRACES

    def _tensor_class(self) -> type[_core.Handle]:
        return Tensor

    def _convert(self, args: _Args, kwargs: _Kwargs) -> Any:
        return self._run_plain(args, kwargs)

    def _miss(self, keys: Keys, graph: Graph, args: _Args, kwargs: _Kwargs) -> Any:
        leaves = leaves_of((args, kwargs))
        # An object that is known by its address must be seen to end.
        is_known = all(is_atom(x) or _is_tensor(x) or type(x).__weakrefoffset__ for x in leaves)
        if not (is_known and self._may_trace()):
            return self._run_plain(args, kwargs)
        try:
            traced = trace(
                self.__wrapped__, (args, kwargs), graph.train, self._tensor_class(), None
            )
        except Exception:
            traced = None  # If the arguments are bad, the function will now say so.
        self._keep(keys, traced, leaves)
        return self._call_as(args, kwargs, args, kwargs)


def _find_dependencies(
    function: Callable[..., Any], args: _Args, leaves: list[Any], containers: list[Any]
) -> Dependencies:
    # A named tuple is taken apart like any other, but its class may have methods.
    classes = {type(each) for each in containers} - {tuple, list, dict}
    dependencies = Dependencies(function, args, [*leaves, *classes])
    reached = set(map(id, dependencies.objects()))
    if any(id(x) in reached for x in leaves if _is_tensor(x) and not x._is_parameter):
        raise Untraceable("it can reach one of its arguments by another way")
    if np.ndarray in map(type, leaves) and id(isinstance) in reached:
        raise Untraceable("it may ask whether an argument is a NumPy array")
    return dependencies


def _contents_of(containers: list[Any]) -> list[Any]:
    """Each container is followed by its items."""
    return [
        x
        for each in containers
        for x in (each, *each, *(each.values() if type(each) is dict else ()))
    ]


def _are_same(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(map(operator.is_, before, after))


def _is_tensor(value: object) -> bool:
    return isinstance(value, _core.Handle)


def _forget(cache: "weakref.ref[Compiled]", key: Hashable, _: object) -> None:
    if (compiled := cache()) is not None:
        compiled._forget(key)

"""`plait.compile`: when to trace a function, and how long a trace stays good."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np

from plait import _core
from plait._base import describe
from plait.engine._graph import Graph
from plait.engine._tensor import Tensor, tensor
from plait.engine._tracing import leaves_of, map_leaves, trace
from plait.engine._watching import Attribute, Watched, containers_in, noting_reads, watchers

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MOST_TRACES_IN_ALL = 8192


def compile(function: _Function) -> _Function:
    """`function`, traced once for each kind of input, and then recorded in one native call.

    It gives the same results as the function, and is worth most on a small one that is called very
    often, such as the cell of a tree. It also works on a method and on a module.

    The function takes and gives tensors, alone or in lists, tuples and dicts. Any other argument is
    a setting, which must be hashable. Each new combination of shapes, settings and `train` is
    traced, up to 128 of them for each `self`. Later ones run as plain Python.

    A trace follows the current weights, draws fresh random numbers, and is made again when an
    attribute of a module that it used is set, or an item of a list or dict in such an attribute.
    Any other Python value, such as a global, stays as it was when traced. Reading a tensor's value
    inside the function raises.
    """
    if not callable(function):
        raise TypeError(f"[compile] expected a function, got {describe(function)}")
    return cast(_Function, function if isinstance(function, Compiled) else Compiled(function))


def compile_cell(function: Callable[..., Any]) -> "Compiled":
    """For plait's own cells, which read no module. The result's `_scan` runs a whole sequence."""
    return Compiled(function, watches_modules=False)


class _Entry(NamedTuple):
    owners: tuple[int, ...]
    reads: set[Attribute]
    kept: list[object]  # What must live for as long as the key, which holds its address.


class Compiled(_core.TraceCache):
    """The core looks each call up in `_traces`, and calls `_miss` if it cannot record it."""

    __wrapped__: Callable[..., Any]
    # For each combination of the objects, such as `self`, that the function is called with.
    _most_traces = 128

    def __init__(self, function: Callable[..., Any], watches_modules: bool = True) -> None:
        super().__init__()
        functools.update_wrapper(self, function, updated=())
        self._watches_modules = watches_modules
        self._entries: dict[Hashable, _Entry] = {}
        self._counts: Counter[tuple[int, ...]] = Counter()
        self._watched: set[Attribute] = set()

    def _miss(
        self, key: Hashable, graph: Graph | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        leaves = leaves_of((args, kwargs))
        if key is None:
            if not any([_needs_converting(leaf) for leaf in leaves]):  # noqa: C419  Checks them all.
                return self.__wrapped__(*args, **kwargs)
            args, kwargs = map_leaves(_converted, (args, kwargs))
            return self(*args, **kwargs)
        assert graph is not None
        self._forget(key)  # A list that its trace used may have changed.
        objects = [leaf for leaf in leaves if _is_known_by_address(leaf)]
        mortal = [each for each in objects if type(each).__weakrefoffset__]
        owners = tuple(map(id, mortal))
        if self._counts[owners] >= self._most_traces or len(self._entries) >= _MOST_TRACES_IN_ALL:
            return self.__wrapped__(*args, **kwargs)
        with noting_reads(self._watches_modules) as values:
            traced, kept = trace(self.__wrapped__, args, kwargs, graph.train, self._tensor_class())
        reads = set(values)
        records = [each if isinstance(each, Hashable) else vars(each) for each in mortal]
        for container in containers_in([*values.values(), *records]):
            traced.guard(container)
        forget = functools.partial(_forget, weakref.ref(self), key)
        kept += [weakref.ref(each, forget) if id(each) in owners else each for each in objects]
        self._entries[key] = _Entry(owners, reads, kept)
        self._counts[owners] += 1
        if reads:
            self._watched |= reads
            watchers[id(self)] = self
        self._traces[key] = traced
        return traced.call(graph, args, kwargs)

    def _tensor_class(self) -> type[_core.Handle]:
        """For the keys of random draws, if no argument is a tensor."""
        return Tensor

    def _forget(self, key: Hashable) -> None:
        self._traces.pop(key, None)
        if (entry := self._entries.pop(key, None)) is not None:
            self._counts[entry.owners] -= 1
            if self._counts[entry.owners] <= 0:
                self._counts.pop(entry.owners, None)
            if entry.reads:
                self._watched = set().union(*[e.reads for e in list(self._entries.values())])

    def _attribute_changed(self, attribute: Attribute) -> None:
        for key, entry in list(self._entries.items()):
            if attribute in entry.reads:
                self._forget(key)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """A compiled module still has its parameters and its methods."""
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(self.__wrapped__, name)

        def __setattr__(self, name, value):
            wrapped = vars(self).get("__wrapped__")
            if isinstance(wrapped, Watched) and not name.startswith("_"):
                setattr(wrapped, name, value)
            else:
                super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is pickled by its name, as functions are. Traces are left out."""
        name = vars(self).get("__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (compile, (self.__wrapped__,))


def _forget(cache: "weakref.ref[Compiled]", key: Hashable, _: object) -> None:
    if (compiled := cache()) is not None:
        compiled._forget(key)


def _is_known_by_address(value: object) -> bool:
    if isinstance(value, _core.Handle):
        return value._is_parameter
    hash_method: object = type(value).__hash__
    return value is not None and hash_method in (object.__hash__, None)


def _needs_converting(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return True
    # An object such as a dataclass of layers is told apart by its identity.
    if isinstance(value, Hashable) or (
        hasattr(value, "__dict__") and not hasattr(value, "__len__")
    ):
        return False
    raise TypeError(f"[compile] expected tensors and hashable settings, got {describe(value)}")


def _converted(value: object) -> object:
    return tensor(value) if isinstance(value, np.ndarray) else value

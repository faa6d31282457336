"""All the Python state that a call can read, found without running it.

A path such as `self.gate.weight` is followed step by step. What it ends at *escapes*: the code may
do anything with that value, so its items, its operators and every attribute that any of the code
names are followed too. Whatever is not understood makes the call untraceable.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from plait import _core
from plait.engine._compile.bytecode import Untraceable, reads_of
from plait.engine._compile.purity import hides_state, is_atom, is_layer, is_pure, is_safe_attribute

# Every call checks all of it, so more would cost what a trace saves.
_MOST_OBJECTS, _MOST_ARRAY_BYTES = 4096, 16384
_PLAIN_BASES = (object, SimpleNamespace, tuple)
# Python calls these when an object is made, changed, copied or described, not when it is used.
_NOT_OPERATORS = (
    "init new post_init del setattr delattr repr str reduce reduce_ex getstate setstate getnewargs "
    "copy deepcopy replace init_subclass class_getitem subclasshook annotate annotate_func"
)
_ABSENT: Any = object()


class Observation:
    """What was seen of one object. `_core.Guard` checks that it is still so."""

    __slots__ = ("attributes", "entries", "is_array", "is_constant", "items", "value")

    def __init__(self, value: Any) -> None:
        self.value, self.is_array = value, False
        self.is_constant = isinstance(value, _core.Handle) or is_atom(value) or is_pure(value)
        self.items: list[Observation] | None = None  # A dict's keys and values take turns.
        self.attributes: dict[str, Observation] = {}
        self.entries: dict[str, Observation | None] = {}  # Of a dict. None if it has no such key.


class Dependencies:
    """Those of `function(*args)`. `leaves` are the values in all its arguments."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[object], leaves: Iterable[object]
    ) -> None:
        self._roots: list[Observation] = []
        self._seen: dict[int, Observation] = {}
        self._escaped: dict[int, Observation] = {}
        self._names: set[str] = set()  # The attributes that are read from values that escape.
        self._visited: set[tuple[int, int]] = set()
        self._count = 0

        objects = [leaf for leaf in leaves if not is_data(leaf)]
        start, named = self._root(function), {}
        if type(function) is FunctionType and not start.is_constant:
            parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
            for name, value in zip(parameters, args, strict=False):
                if places := [at for at, each in enumerate(objects) if each is value]:
                    named[name] = self._root(objects.pop(places[0]))
            self._visit(start, named)
        else:
            self._escape(start)
        for each in objects:
            self._escape(self._root(each))

    def guard(self) -> _core.Guard:
        tensors = [each for each in self.objects() if is_data(each)]
        return _core.Guard(self._roots, [each for each in tensors if type(each) is not np.ndarray])

    def __len__(self) -> int:
        """How many objects a guard has to check."""
        return self._count

    def objects(self) -> list[Any]:
        return [observation.value for observation in self._seen.values()]

    def _root(self, value: object) -> Observation:
        """For an object that the guard can find only through a weak reference."""
        if id(value) not in self._seen:
            observation = self._observe(value)
            if not observation.is_constant:
                if not type(value).__weakrefoffset__:
                    raise _not_understood(value)
                self._roots.append(observation)
        return self._seen[id(value)]

    def _observe(self, value: object) -> Observation:
        """A new observation. Only an object's first one gets its details."""
        self._count += 1
        if self._count > _MOST_OBJECTS:
            raise Untraceable(f"it can read more than {_MOST_OBJECTS} objects")
        observation = Observation(value)
        self._seen.setdefault(id(value), observation)
        return observation

    def _attribute(self, owner: Observation, name: str) -> Observation:
        if name not in owner.attributes:
            owner.attributes[name] = self._observe(getattr(owner.value, name))
        return self._seen[id(owner.attributes[name].value)]

    def _entry(self, owner: Observation, name: str) -> Observation | None:
        if name not in owner.entries:
            value = owner.value.get(name, _ABSENT)
            owner.entries[name] = None if value is _ABSENT else self._observe(value)
        return (entry := owner.entries[name]) and self._seen[id(entry.value)]

    def _items(self, owner: Observation) -> list[Observation]:
        if owner.items is None:
            values = owner.value
            if len(values) > _MOST_OBJECTS:
                raise Untraceable(f"it can read more than {_MOST_OBJECTS} objects")
            if isinstance(values, dict):
                values = [each for pair in list(values.items()) for each in pair]
            owner.items = [self._observe(each) for each in list(values)]
        return [self._seen[id(item.value)] for item in owner.items]

    def _visit(self, function: Observation, known: dict[str, Observation]) -> None:
        """Follow what a function's code reads, given the values of some of its arguments."""
        code = self._attribute(function, "__code__").value
        reads = reads_of(code)
        if assigned := reads.assigned.intersection(code.co_freevars):
            raise Untraceable(f"it sets the variable {min(assigned)} of an outer function")
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function.value, defaults):
                self._escape(self._attribute(function, defaults))
        if code.co_freevars:
            cells = self._items(self._attribute(function, "__closure__"))
            for name, cell in zip(code.co_freevars, cells, strict=True):
                known[name] = self._attribute(cell, "cell_contents")
        for name in reads.assigned & known.keys():
            self._escape(known.pop(name))
        self._add_names(reads.other_attributes)
        for variable, *path in reads.variable_paths:
            if variable != "__class__":  # It is there for `super`.
                self._follow(known.get(variable), path)
        for variable, *path in reads.global_paths:
            found = self._entry(self._attribute(function, "__globals__"), variable)
            if (
                variable == "super"
                and not found
                and code.co_argcount
                and code.co_varnames[0] in known
            ):
                self._call_bases(known[code.co_varnames[0]], reads.other_attributes)
                continue
            builtin = function.value.__builtins__.get(variable)
            if found is None and not is_pure(builtin):
                raise Untraceable(f"it uses {variable}")
            self._follow(found or self._root(builtin), path)

    def _call_bases(self, instance: Observation, names: frozenset[str]) -> None:
        """`super()` may give any class's method of one of those names."""
        for kind in type(instance.value).__mro__:
            for name in names.intersection(vars(kind)):
                self._call_descriptor(instance, vars(kind)[name])

    def _follow(self, found: Observation | None, path: Sequence[str]) -> None:
        """None stands for a value that has been computed, from others that have escaped."""
        for at, name in enumerate(path):
            if found is None or not _has_attributes(found):
                self._add_names(path[at:])
                break
            found = self._member(found, name)
        if found is not None:
            self._escape(found)

    def _add_names(self, names: Iterable[str]) -> None:
        for name in set(names) - self._names:
            if not is_safe_attribute(name):
                raise Untraceable(f"it uses .{name}")
            self._names.add(name)
            for observation in list(self._escaped.values()):
                self._try_name(observation, name)

    def _try_name(self, owner: Observation, name: str) -> None:
        value = owner.value
        if not _has_attributes(owner):
            if hides_state(value, name):
                raise Untraceable(f"it uses .{name} of a {type(value).__name__}")
        elif name in getattr(value, "__dict__", ()) or _of_class(value, name) is not _ABSENT:
            self._follow(owner, [name])

    def _member(self, owner: Observation, name: str) -> Observation | None:
        """What `owner.name` gives, or None if Python code computes it."""
        value = owner.value
        if name.startswith("__") and name != "__call__":
            raise Untraceable(f"it uses .{name}")
        if isinstance(value, ModuleType):
            getattr(value, name)  # A package may import it only now.
            return self._entry(self._attribute(owner, "__dict__"), name) or self._attribute(
                owner, name
            )
        if isinstance(value, enum.EnumType) and name in value.__members__:
            return self._attribute(owner, name)
        if isinstance(value, _core.TraceCache):
            self._follow(self._attribute(owner, "__wrapped__"), [name])
            return None
        is_class, found = isinstance(value, type), _of_class(value, name)
        if not is_class and not _has_plain_lookup(value):
            raise _not_understood(value)
        if not is_class and type(found) is MemberDescriptorType:
            return self._attribute(owner, name)
        if not is_class and not hasattr(found, "__set__") and hasattr(value, "__dict__"):
            own = self._entry(self._attribute(owner, "__dict__"), name)
            if own is not None:
                return own
        if found is _ABSENT:
            raise Untraceable(f"it uses .{name}, which a {type(value).__name__} does not have")
        if not hasattr(type(found), "__get__"):
            return self._attribute(self._root(value if is_class else type(value)), name)
        self._call_descriptor(owner, found)
        return None

    def _call_descriptor(self, owner: Observation, found: Any) -> None:
        is_class = isinstance(owner.value, type)
        if isinstance(owner.value, tuple) or _is_named_tuple(owner.value):
            self._escape(owner)
            if type(found).__name__ == "_tuplegetter":
                return
        if type(found) is staticmethod:
            self._escape(self._root(found.__func__))
        elif type(found) is classmethod and not is_pure(found.__func__):
            kind = owner if is_class else self._root(type(owner.value))
            self._call(self._root(found.__func__), kind)
        else:
            method = self._root(found.fget if type(found) is property else found)
            self._escape(method) if is_class else self._call(method, owner)

    def _call(self, method: Observation, instance: Observation) -> None:
        if (pair := (id(method.value), id(instance.value))) in self._visited:
            return
        self._visited.add(pair)
        function = method.value
        if method.is_constant:
            self._escape(instance)
        elif isinstance(function, _core.TraceCache):
            self._call(self._attribute(method, "__wrapped__"), instance)
        elif type(function) is FunctionType and function.__code__.co_argcount:
            self._visit(method, {function.__code__.co_varnames[0]: instance})
        else:
            self._escape(method)
            self._escape(instance)

    def _escape(self, observation: Observation) -> None:
        if id(value := observation.value) in self._escaped:
            return
        self._escaped[id(value)] = observation
        if isinstance(value, _core.Handle):
            if value._graph is not None:
                raise Untraceable("it uses a tensor of a graph that is not among its arguments")
            if not type(value).__module__.startswith("plait"):
                raise _not_understood(value)
        elif observation.is_constant:
            pass
        elif type(value) in (list, tuple, dict):
            for item in self._items(observation):
                self._escape(item)
        elif type(value) is np.ndarray:
            if value.nbytes > _MOST_ARRAY_BYTES or value.dtype.hasobject:
                raise Untraceable("it reads a large NumPy array; keep it as a tensor")
            observation.is_array = True
        elif type(value) is FunctionType:
            self._visit(observation, {})
        elif type(value) is MethodType:
            method = self._attribute(observation, "__func__")
            self._call(method, self._attribute(observation, "__self__"))
        elif isinstance(value, _core.TraceCache):
            self._escape(self._attribute(observation, "__wrapped__"))
        elif type(value) is functools.partial:
            for name in ("func", "args", "keywords"):
                self._escape(self._attribute(observation, name))
        elif isinstance(value, type | ModuleType):
            if not (_is_named_tuple(value) or isinstance(value, enum.EnumType)):
                raise Untraceable(f"it uses {value.__name__}")
        else:
            self._escape_instance(observation)
        for name in list(self._names):
            self._try_name(observation, name)

    def _escape_instance(self, instance: Observation) -> None:
        value = instance.value
        if not _has_plain_lookup(value):
            raise _not_understood(value)
        kinds = [kind for kind in type(value).__mro__ if kind not in _PLAIN_BASES]
        in_layer = any(map(is_layer, kinds))
        if in_layer or type(value) is SimpleNamespace:
            self._escape(self._attribute(instance, "__dict__"))
        if isinstance(value, tuple):
            for item in self._items(instance):
                self._escape(item)
        if dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                self._follow(instance, [field.name])
        for kind in kinds:
            for name, member in list(vars(kind).items()):
                if name.startswith("__"):
                    is_used = callable(member) and name[2:-2] not in _NOT_OPERATORS.split()
                    if is_used and not _is_generated(member) and member is _of_class(value, name):
                        self._call_descriptor(instance, member)
                # A layer's own code may call anything that a subclass has overridden.
                elif in_layer and not kind.__module__.startswith("plait."):
                    self._follow(instance, [name])


def is_data(value: object) -> bool:
    return type(value) is np.ndarray or (
        isinstance(value, _core.Handle) and not value._is_parameter
    )


def _has_attributes(observation: Observation) -> bool:
    """Whether its attributes are followed one by one. The others are known as a whole."""
    whole = (list, tuple, dict, np.ndarray, FunctionType, MethodType, functools.partial)
    return not observation.is_constant and type(observation.value) not in whole


def _of_class(value: object, name: str) -> Any:
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    return next((vars(kind)[name] for kind in kinds if name in vars(kind)), _ABSENT)


def _has_plain_lookup(value: object) -> bool:
    owner = getattr(_of_class(value, "__getattribute__"), "__objclass__", None)
    return owner in _PLAIN_BASES and _of_class(value, "__getattr__") is _ABSENT


def _is_named_tuple(value: object) -> bool:
    return isinstance(value, type) and value.__bases__ == (tuple,) and hasattr(value, "_fields")


def _is_generated(member: object) -> bool:
    """Whether `dataclasses` wrote this comparison, which reads only the fields."""
    return type(member) is FunctionType and member.__code__.co_qualname.startswith("__create_fn__")


def _not_understood(value: object) -> Untraceable:
    name = getattr(value, "__qualname__", None)
    return Untraceable(f"it uses {name if isinstance(name, str) else f'a {type(value).__name__}'}")

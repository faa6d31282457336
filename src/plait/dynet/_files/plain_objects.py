"""Unpickling plain objects, such as a vocabulary, without running any code that the file chooses.

The unpickler gets an inert stand-in for each class or function that the file names. It records what
the file would have done. `Rebuilder` then makes the real objects, with built-in operations alone.
"""

import abc
import argparse
import collections
import collections.abc as abc_classes
import enum
import inspect
import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any, ClassVar, Generic

import numpy as np

_ATOMS = (type(None), bool, int, float, str, bytes, bytearray)
_FACTORIES = (bool, int, float, str, tuple, list, dict, set)  # For a defaultdict.
_MAPPINGS = (collections.OrderedDict, collections.defaultdict, collections.Counter, dict)
_PLAIN_BASES = (*_MAPPINGS, list, set, tuple, argparse.Namespace, types.SimpleNamespace, object)
_HARMLESS_BASES = (
    abc.ABC,
    Generic,
    *argparse.Namespace.__mro__,
    *abc_classes.MutableMapping.__mro__,
    *abc_classes.Sequence.__mro__,
)
# A class that has one of these relies on its own code being run to make an object, or to end one.
_HOOKS = ("__new__", "__del__", "__setstate__", "__reduce__", "__reduce_ex__", "__getnewargs__")
# Their objects are not the program's own, and some of them would act on what a file put in them.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "plait"}
_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}  # Since Python 2.


def current_module(module: str) -> str:
    return "plait.dynet" if module in ("dynet", "_dynet") else _RENAMED.get(module, module)


class StandIn:
    """Each subclass stands for one name, and each instance for what calling it would give."""

    module: ClassVar[str]
    name: ClassVar[str]
    arguments: tuple[Any, ...]
    items: list[Any]
    pairs: list[tuple[Any, Any]]
    state: Any = None

    def __new__(cls, *arguments: object) -> "StandIn":
        self = super().__new__(cls)
        self.arguments, self.items, self.pairs = arguments, [], []
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.pairs.append((key, value))

    def extend(self, items: Iterable[object]) -> None:
        self.items.extend(items)


def stand_in(module: str, name: str) -> type[StandIn]:
    if module == "__builtin__":
        name = {"long": "int", "unicode": "str"}.get(name, name)
    return type("StandIn", (StandIn,), {"module": current_module(module), "name": name})


def _refusal(named: type[StandIn], reason: str) -> pickle.UnpicklingError:
    return pickle.UnpicklingError(f"{named.module}.{named.name}, which {reason}")


def _find(named: type[StandIn]) -> Any:
    """Looks only in what is imported already, and triggers no lazy attribute."""
    found: Any = sys.modules.get(named.module)
    for part in named.name.split("."):
        found = None if found is None else inspect.getattr_static(found, part, None)
    if found is None:
        raise _refusal(named, "is not in a module that is imported already")
    return found


def _named_value(named: type[StandIn]) -> Any:
    """A class or a function that is itself a value, such as a builder or an activation."""
    found = _find(named)
    if isinstance(found, type):
        if found in _FACTORIES or inspect.getattr_static(found, "from_spec", None) is not None:
            return found
    elif named.module == "plait.dynet" and callable(found):
        home = getattr(inspect.unwrap(found), "__globals__", {}).get("__name__", "")
        if home.startswith("plait.dynet._operations."):
            return found
    raise _refusal(named, "is neither a class with `from_spec` nor one of DyNet's operations")


def _plain_base(named: type[StandIn], kind: Any) -> Any:
    """The built-in class that holds the contents of a plain class's objects."""
    if not isinstance(kind, type):
        raise _refusal(named, "would have to be called")
    for ancestor in kind.__mro__:
        if ancestor in _PLAIN_BASES or ancestor in _HARMLESS_BASES:
            continue
        is_named_tuple = "_fields" in vars(ancestor) and issubclass(ancestor, tuple)
        has_hooks = not is_named_tuple and not vars(ancestor).keys().isdisjoint(_HOOKS)
        is_native = ancestor.__flags__ & (1 << 8)  # Only a class written in C is immutable.
        if has_hooks or is_native or ancestor.__module__.partition(".")[0] in _LIBRARIES:
            raise _refusal(named, "needs code of its own to make an object")
    return next(base for base in _PLAIN_BASES if issubclass(kind, base))


def _hashes_plainly(key: object) -> bool:
    if isinstance(key, tuple | frozenset):
        parts = (tuple if isinstance(key, tuple) else frozenset).__iter__(key)  # type: ignore[arg-type]
        if not all(map(_hashes_plainly, parts)):
            return False
    methods = type(key).__hash__, type(key).__eq__
    return all(
        isinstance(m, types.WrapperDescriptorType) or m is enum.Enum.__hash__ for m in methods
    )


class Rebuilder:
    """Makes the real objects of one pickle. Objects that were shared are shared again."""

    def __init__(self) -> None:
        self._made: dict[int, Any] = {}

    def rebuild(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if id(value) in self._made:
            return self._made[id(value)]
        if isinstance(value, StandIn):
            made = self._object(value)
        elif kind is list:
            made = self._made[id(value)] = []
            made.extend(map(self.rebuild, value))
        elif kind is dict:
            made = self._made[id(value)] = {}
            made.update((self._key(key), self.rebuild(item)) for key, item in value.items())
        elif kind in (tuple, set, frozenset):
            made = kind(map(self.rebuild if kind is tuple else self._key, value))
        else:
            made = _named_value(value)
        self._made[id(value)] = made
        return made

    def _key(self, value: Any) -> Any:
        key = self.rebuild(value)
        if type(key) not in _ATOMS and not _hashes_plainly(key):
            raise pickle.UnpicklingError(f"a key of {type(key)}, which needs its own code to hash")
        return key

    def _object(self, record: StandIn) -> Any:
        named, arguments = type(record), record.arguments
        match named.module, named.name, arguments:
            case "copyreg", "_reconstructor", (kind, _, contents):  # The oldest protocols.
                named, arguments = kind, () if contents is None else (contents,)
            case "builtins", "set" | "frozenset", (list(items),):
                return (set if named.name == "set" else frozenset)(map(self._key, items))
            case "_codecs", "encode", (str(text), "latin1"):
                return text.encode("latin1")
        if named.module.partition(".")[0] == "numpy":
            return self._from_numpy(record)
        kind = _find(named)
        if isinstance(kind, enum.EnumType):
            return vars(kind)["_value2member_map_"][self._key(*arguments)]
        return self._plain_object(record, named, kind, arguments)

    def _plain_object(
        self, record: StandIn, named: type[StandIn], kind: Any, arguments: tuple[Any, ...]
    ) -> Any:
        base, items, pairs = _plain_base(named, kind), record.items, record.pairs
        if base is tuple:
            is_spread = hasattr(kind, "_fields") and type(record).name != "_reconstructor"
            made = tuple.__new__(kind, map(self.rebuild, arguments if is_spread else arguments[0]))
        else:
            made = base.__new__(kind)
            self._made[id(record)] = made
            match arguments:
                case (factory,) if base is collections.defaultdict:
                    vars(base)["default_factory"].__set__(made, self.rebuild(factory))
                case (dict(contents),) if base in _MAPPINGS:
                    pairs = [*contents.items(), *pairs]
                case (list(contents),) if base in _MAPPINGS:
                    pairs = [*contents, *pairs]
                case (list(contents),) if base in (list, set):
                    items = [*contents, *items]
                case (_, *_):
                    raise _refusal(named, "would have to be called")
        for item in items:
            set.add(made, self._key(item)) if base is set else list.append(made, self.rebuild(item))
        for key, item in pairs:
            base.__setitem__(made, self._key(key), self.rebuild(item))
        attributes, slots = record.state if type(record.state) is tuple else (record.state, None)
        if attributes:
            object.__getattribute__(made, "__dict__").update(self.rebuild(attributes))
        for name, item in (slots or {}).items():
            slot = inspect.getattr_static(kind, name)
            types.MemberDescriptorType.__set__(slot, made, self.rebuild(item))
        return made

    def _from_numpy(self, record: StandIn) -> Any:
        """Scalars and arrays of numbers or text, from their bytes."""
        match record.name, record.arguments, record.state:
            case "dtype", (str(code), *_), (_, str(order), *_) if code[0] in "biufcSU":
                return np.dtype(order + code)
            case "scalar", (StandIn() as dtype, data), None:
                return self._array(dtype, data)[0]
            case "_reconstruct", _, (_, shape, StandIn() as dtype, bool(by_columns), data):
                return self._array(dtype, data).reshape(shape, order="F" if by_columns else "C")
            case "_frombuffer", (data, StandIn() as dtype, shape, "C" | "F" as order), None:
                return self._array(dtype, data).reshape(shape, order=order)
        raise _refusal(type(record), "is not a scalar or an array of numbers or text")

    def _array(self, dtype: StandIn, data: object) -> Any:
        return np.frombuffer(self.rebuild(data), self._from_numpy(dtype)).copy()

"""What Python's objects hold, for the search for a module's parameters."""

import contextlib
import dis
import functools
import gc
import inspect
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

ATOMS = frozenset([str, int, float, bool, type(None)])
# The program's own structure, from which everything in the process can be reached.
_NEVER_ENTERED = (type, types.ModuleType, types.CodeType, types.FrameType, property)


def may_hold_objects(value: object) -> bool:
    """False for numbers and strings, and for weak references, which hold nothing."""
    if type(value) in weakref.ProxyTypes:
        return False
    if isinstance(value, np.ndarray):
        return bool(value.dtype.hasobject)
    return gc.is_tracked(value) and not isinstance(value, _NEVER_ENTERED)


class Sieve:
    """Finds out in bulk that a large container, such as a data set, leads to nothing wanted."""

    def __init__(self, *wanted: type) -> None:
        self._wanted = wanted
        self._cleared: set[int] = set()
        self._suspect: set[int] = set()  # So that nothing is sifted over and over.

    def clears(self, container: object) -> bool:
        seen: set[int] = set()
        level: list[Any] = [container]
        while level:
            kinds = set(filter(_may_lead_on, set(map(type, level))))
            new = {id(one): one for one in level if type(one) in kinds}
            if any(map(self._is_wanted, kinds)) or not self._suspect.isdisjoint(new):
                self._suspect |= seen
                return False
            for known in new.keys() & seen | new.keys() & self._cleared:
                del new[known]
            seen.update(new)
            level = gc.get_referents(*new.values())
            if arrays := {kind for kind in kinds if issubclass(kind, np.ndarray)}:
                held = [one for one in new.values() if type(one) in arrays and one.dtype.hasobject]
                level += [item for array in held for item in array.flat]
        self._cleared |= seen
        return True

    def _is_wanted(self, kind: type) -> bool:
        """From a function, the garbage collector would go on to its whole module."""
        return issubclass(kind, (*self._wanted, types.FunctionType))


def _may_lead_on(kind: type) -> bool:
    return kind not in ATOMS and not issubclass(kind, _NEVER_ENTERED)


def is_plaits(kind: Any) -> bool:
    """Whether plait defines this class or function."""
    return f"{kind.__module__}.".startswith("plait.")


def named_contents(value: object) -> Iterator[tuple[object, object]]:
    """What `value` holds under names that are the same in every run of the program."""
    if isinstance(value, types.FunctionType):
        variables = map(contents_of, value.__closure__ or ())
        yield from zip(value.__code__.co_freevars, variables, strict=True)
        positional = value.__code__.co_varnames[: value.__code__.co_argcount]
        yield from zip(positional[::-1], (value.__defaults__ or ())[::-1], strict=False)
        yield from (value.__kwdefaults__ or {}).items()
    elif isinstance(value, types.MethodType):
        yield from [("self", value.__self__), ("function", value.__func__)]
    elif isinstance(value, types.MappingProxyType):
        yield from value.items()
    elif isinstance(value, deque):
        yield from enumerate(list(value))
    elif isinstance(value, np.ndarray):
        yield from enumerate(value.flat)
    else:
        with contextlib.suppress(AttributeError):  # Plain `vars` could run code of its own.
            yield from list(object.__getattribute__(value, "__dict__").items())
        yield from slots_of(value)


def contents_of(cell: types.CellType) -> object:
    """The value of a closure's variable, or None if it has none yet."""
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return None


def slots_of(value: object) -> Iterator[tuple[str, object]]:
    """The attributes that are in no `__dict__`, such as a partial's arguments."""
    for name, slot in _slots(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            yield name, slot.__get__(value)


@functools.lru_cache(256)
def _slots(kind: type) -> list[tuple[str, Any]]:
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    slots = [(name, one) for name, one in members if inspect.ismemberdescriptor(one)]
    return [(name, one) for name, one in slots if not name.startswith("__")]


def class_attributes(value: object) -> Iterator[tuple[str, object]]:
    """The data that it has from the user's classes. Methods are left out."""
    hidden = set(vars(value))
    for base in users_classes(type(value)):  # type: ignore[arg-type]
        for name, one in list(vars(base).items()):
            if not (name in hidden or name.startswith("__") or hasattr(type(one), "__get__")):
                hidden.add(name)
                yield name, one


@functools.lru_cache(256)
def users_classes(kind: type) -> list[type]:
    """It and its bases, but for `object` and those of plait."""
    return [base for base in kind.__mro__[:-1] if not is_plaits(base)]


def all_contents(value: object) -> Iterable[object]:
    """Also what has no lasting name: a set's members, a dict's keys, what an iterator has left."""
    if not isinstance(value, types.FunctionType):
        return filter(gc.is_tracked, gc.get_referents(value))
    if value.__name__ != "<lambda>":
        return []
    # At the top of a script, a lambda has globals where it would otherwise have a closure.
    used = [one.argval for one in dis.get_instructions(value) if one.opname == "LOAD_GLOBAL"]
    return [value.__globals__.get(name) for name in used]

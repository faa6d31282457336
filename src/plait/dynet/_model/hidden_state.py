"""DyNet's objects hide their state, so a program's subclass may use any name for its own.

plait keeps that state in private attributes and methods. Where a subclass uses one of their names,
the name gets two values: one for plait's code, and one for all other code.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

_ABSENT: Any = object()


class HidesState:
    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if _is_plaits(cls.__module__):
            return
        own = [kind for kind in cls.__mro__[:-1] if not _is_plaits(kind.__module__)]
        used = {name for kind in own for code in _methods(kind) for name in _names_in(code)}
        for name in _hidden_names(cls) & used.union(*map(vars, own)):  # type: ignore[arg-type]
            _share_name(cls, name)
        if cls.__setattr__ is object.__setattr__:
            cls.__setattr__ = _set_attribute  # type: ignore[method-assign]


def _set_attribute(self: Any, name: str, value: object) -> None:
    """Code outside the class may set an attribute whose name the class never mentions."""
    kind: Any = type(self)
    if name in _hidden_names(kind) and not _is_plaits_code(sys._getframe(1)):
        _share_name(kind, name)
    object.__setattr__(self, name, value)


def _share_name(kind: type, name: str) -> None:
    if not isinstance(vars(kind).get(name), _SharedName):
        setattr(kind, name, _SharedName(name, vars(kind).get(name, _ABSENT)))


class _SharedName:
    """Takes the place of `defined`, which is what the user's class has under that name."""

    def __init__(self, name: str, defined: Any) -> None:
        self._name, self._defined = name, defined

    def __get__(self, instance: Any, kind: type) -> Any:
        key, found = self._for_caller(kind)
        if instance is not None and key in vars(instance) and not inspect.isdatadescriptor(found):
            return vars(instance)[key]
        if found is _ABSENT:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        return found.__get__(instance, kind) if hasattr(type(found), "__get__") else found

    def __set__(self, instance: Any, value: object) -> None:
        key, found = self._for_caller(type(instance))
        if hasattr(type(found), "__set__"):
            found.__set__(instance, value)
        else:
            vars(instance)[key] = value

    def __delete__(self, instance: Any) -> None:
        if vars(instance).pop(self._for_caller(type(instance))[0], _ABSENT) is _ABSENT:
            raise AttributeError(self._name)

    def _for_caller(self, kind: type) -> tuple[str, Any]:
        """The key of the caller's value in an instance, and what its side's classes define."""
        is_plaits = _is_plaits_code(sys._getframe(2))
        # From this one's own class on, since `super` may have led here.
        bases = itertools.dropwhile(
            lambda base: vars(base).get(self._name) is not self, kind.__mro__
        )
        side = [base for base in bases if _is_plaits(base.__module__) == is_plaits]
        members = [vars(base).get(self._name, _ABSENT) for base in side]
        defined = [one._defined if isinstance(one, _SharedName) else one for one in members]
        found = next((one for one in defined if one is not _ABSENT), _ABSENT)
        return self._name if is_plaits else _users_key(self._name), found


def _users_key(name: str) -> str:
    return f"{name} of the subclass"


def _is_plaits(module: str) -> bool:
    return module.startswith("plait.")


def _is_plaits_code(frame: FrameType) -> bool:
    """A `__setattr__` acts for its caller."""
    while frame.f_back and frame.f_code.co_name in ("__setattr__", "_set_attribute"):
        frame = frame.f_back
    return _is_plaits(frame.f_globals.get("__name__", ""))


@functools.lru_cache(256)
def _hidden_names(kind: type) -> frozenset[str]:
    """Those that plait's classes among its bases define, or set."""
    bases = [base for base in kind.__mro__ if _is_plaits(base.__module__)]
    steps = (
        step for base in bases for code in _methods(base) for step in dis.get_instructions(code)
    )
    names = {step.argval for step in steps if step.opname == "STORE_ATTR"}.union(*map(vars, bases))
    return frozenset(name for name in names if name.startswith("_") and not name.endswith("__"))


def _methods(kind: type) -> Iterator[CodeType]:
    for member in vars(kind).values():
        member = member._defined if isinstance(member, _SharedName) else member
        parts = [getattr(member, name, None) for name in ("fget", "fset", "__func__")]
        for function in filter(inspect.isfunction, [member, *parts]):
            yield getattr(inspect.unwrap(function), "__code__", function.__code__)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):  # As for `hasattr`.
            yield constant
        elif isinstance(constant, CodeType):
            yield from _names_in(constant)

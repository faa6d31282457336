"""The values that never change, and the library functions that depend on their arguments alone."""

import builtins
import enum
import functools
import inspect
import itertools
import math
import operator
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np

from plait import _core
from plait.engine._tensor import Tensor, tensor

_ATOMS = (type(None), type(...), bool, int, float, complex, str, bytes, range, CodeType)
_BUILTINS = (
    "abs all any bool dict divmod enumerate filter float int isinstance iter len list map max min "
    "next pow range reversed round slice sorted sum tuple zip"
)
_NUMPY = (
    "arange array asarray bool_ concatenate eye float32 float64 full int32 int64 linspace ones "
    "outer prod stack tri tril triu where zeros"
)
_PURE = {
    id(each): each
    for each in (
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *(getattr(np, name) for name in _NUMPY.split()),
        *(functools.partial, functools.reduce, itertools.chain, itertools.pairwise),
        *(operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul),
        *(Tensor, tensor),
    )
}
# These modules of plait only record operations, but for the two files that are left out.
_PURE_MODULES = ("plait.ops.", "plait.nn.", "plait.dynet._operations.")
_IMPURE_MODULES = ("plait.ops._custom", "plait.nn._module")
_OF_TENSORS = (
    "T all any argmax argmin astype cumsum dim dtype max mean min ndim reshape shape size squeeze "
    "std sum transpose var"
)
# Methods of strings, arrays and DyNet's inputs that read attributes or have effects.
_IMPURE_METHODS = frozenset({"format", "format_map", "tofile", "dump", "set"})


def is_atom(value: object) -> bool:
    """Whether it is a plain value that never changes."""
    if type(value) is frozenset:
        return all(is_atom(frozenset(x) if type(x) is tuple else x) for x in value)
    if type(value) is slice:
        return all(map(is_atom, (value.start, value.stop, value.step)))
    if isinstance(value, enum.Enum):
        own = [kind for kind in type(value).__mro__ if kind.__module__ not in ("enum", "builtins")]
        members = [item for kind in own for item in vars(kind).items()]
        operators = [
            one for name, one in members if name.startswith("__") and inspect.isfunction(one)
        ]
        return is_atom(value.value) and all(one.__module__ == "enum" for one in operators)
    return type(value) in _ATOMS or isinstance(value, np.number | np.bool_ | np.dtype)


def is_pure(value: object) -> bool:
    """Whether it is a function or a class of a library, and a call has no effect but its result."""
    if id(value) in _PURE or isinstance(value, _core.Operation):
        return True
    if isinstance(value, type):
        return issubclass(value, Exception) and value.__module__ == "builtins"
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, None) is value
    if isinstance(value, BuiltinFunctionType):
        return value.__self__ is math
    if not isinstance(value, FunctionType | _core.Shortcut | _core.TraceCache):
        return False
    # A decorator of the user's has `__wrapped__` too, so only plait's own wrappers are opened.
    function: Any = inspect.unwrap(value, stop=inspect.isfunction)
    module = function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""
    return module.startswith(_PURE_MODULES) and module not in _IMPURE_MODULES


def is_layer(kind: type) -> bool:
    """Whether it is one of plait's layers, whose code reads any of its attributes."""
    return kind.__module__.startswith("plait.nn") and any(map(is_pure, vars(kind).values()))


def is_safe_attribute(name: str) -> bool:
    """Whether it can be read from a value that the function computes, with no effect."""
    if name in _IMPURE_METHODS or (name.startswith("__") and name != "__call__"):
        return False
    return not any(hides_state(kind, name) for kind in _core.Handle.__subclasses__())


def hides_state(value: object, name: str) -> bool:
    """Whether a value that counts as constant has such an attribute, which may yet change."""
    if isinstance(value, enum.Enum):
        return hasattr(value, name) and name not in ("name", "value")
    if issubclass(value if isinstance(value, type) else type(value), _core.Handle):
        return name in dir(value) and name not in _OF_TENSORS.split()
    return not isinstance(value, type) and name in getattr(value, "__dict__", ())

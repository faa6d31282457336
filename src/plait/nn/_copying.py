"""A deep copy of a model whose closures refer to the copy's layers, and not to the original's."""

import copy
import types
from typing import Any, TypeVar

from plait.engine import Parameter
from plait.nn._holders import contents_of
from plait.nn._walk import walk

_Model = TypeVar("_Model")


def deep_copy(model: _Model, memo: dict[int, Any]) -> _Model:
    """As `copy.deepcopy`, which by itself copies no function.

    Args:
        memo: By the `id` of the original, the copies that have been made already.
    """
    if id(deep_copy) in memo:  # This is a layer of the model that is being copied.
        return _reconstruct(model, memo)
    functions = [one for one in _functions_with_weights(model) if id(one) not in memo]
    # The copies start empty, since what they hold may lead back to them.
    cells = {id(cell): types.CellType() for one in functions for cell in one.__closure__ or ()}
    for one in functions:
        closure = tuple(cells[id(cell)] for cell in one.__closure__ or ())
        memo[id(one)] = types.FunctionType(one.__code__, one.__globals__, closure=closure)
    memo[id(deep_copy)] = None
    copied = _reconstruct(model, memo)
    del memo[id(deep_copy)]
    for one in functions:
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            setattr(memo[id(one)], name, copy.deepcopy(getattr(one, name), memo))
        for cell in one.__closure__ or ():
            cells[id(cell)].cell_contents = _copied(contents_of(cell), memo)
    return copied


def _reconstruct(model: _Model, memo: dict[int, Any]) -> _Model:
    """What `copy.deepcopy` does with an object that has no `__deepcopy__`."""
    copied: _Model = copy._reconstruct(model, memo, *model.__reduce_ex__(4))  # type: ignore[attr-defined]
    return copied


def _functions_with_weights(model: object) -> list[types.FunctionType]:
    try:
        values = [member.value for member in walk(model) if member.is_first]
    except ValueError:
        return []  # The copy will be refused in the same way, when its parameters are asked for.
    return [one for one in values if isinstance(one, types.FunctionType) and _leads_to_weights(one)]


def _leads_to_weights(value: object) -> bool:
    return any(isinstance(member.value, Parameter) for member in walk(value))


def _copied(value: object, memo: dict[int, Any]) -> object:
    """A closure's other variables, such as a lock or a file, stay shared."""
    return copy.deepcopy(value, memo) if _leads_to_weights(value) else memo.get(id(value), value)

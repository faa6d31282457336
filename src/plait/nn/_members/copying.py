"""A deep copy of a model whose closures refer to the copy's layers, and not to the original's."""

import copy
import types
from typing import Any, TypeVar

from plait.engine import Parameter
from plait.nn._members.holders import contents_of, may_hold_objects
from plait.nn._members.walk import walk

_Model = TypeVar("_Model")
_ROUTINES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_CONTAINERS: dict[type, Any] = {
    kind: getattr(copy, f"_deepcopy_{kind.__name__}") for kind in (list, tuple, dict)
}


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
    # The model's layers find here how to copy their own parts.
    memo[id(deep_copy)] = _copy_with_functions if functions else copy.deepcopy
    copied = _reconstruct(model, memo)
    del memo[id(deep_copy)]
    for one in functions:
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            setattr(memo[id(one)], name, _copy_with_functions(getattr(one, name), memo))
        for cell in one.__closure__ or ():
            cells[id(cell)].cell_contents = _copied(contents_of(cell), memo)
    return copied


def _reconstruct(model: _Model, memo: dict[int, Any]) -> _Model:
    """What `copy.deepcopy` does with an object that has no `__deepcopy__`."""
    copy_part = memo.get(id(deep_copy), _copy_with_functions)
    copied: _Model = copy._reconstruct(model, memo, *model.__reduce_ex__(4), deepcopy=copy_part)  # type: ignore[attr-defined]
    return copied


def _copy_with_functions(value: object, memo: dict[int, Any]) -> object:
    """As `copy.deepcopy`, which from Python 3.14 does not look for a function in the memo."""
    if id(value) in memo:
        return memo[id(value)]
    if type(value) in _CONTAINERS:
        copied = _CONTAINERS[type(value)](value, memo, _copy_with_functions)
    elif _is_plain_holder(value):
        copied = _reconstruct(value, memo)
    else:
        return copy.deepcopy(value, memo)
    memo[id(value)] = copied
    memo.setdefault(id(memo), []).append(value)  # So that no other object gets its id.
    return copied


def _is_plain_holder(value: object) -> bool:
    if not may_hold_objects(value) or isinstance(value, _ROUTINES):
        return False
    return not hasattr(value, "__deepcopy__") and _leads_to_weights(value)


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
    if _leads_to_weights(value):
        return _copy_with_functions(value, memo)
    return memo.get(id(value), value)

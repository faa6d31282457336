"""A deep copy of a model whose closures refer to the copy's layers, and not to the original's.

`copy.deepcopy` copies no function, and from Python 3.14 does not look for one in its memo. So what
may hold one is rebuilt here, by the same protocol, and all else is left to `copy.deepcopy`.
"""

import copy
import types
from typing import Any, TypeVar

from plait.engine import Parameter
from plait.nn._members.holders import contents_of, may_hold_objects
from plait.nn._members.walk import walk

_Model = TypeVar("_Model")
_ROUTINES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType)


def deep_copy(model: _Model, memo: dict[int, Any]) -> _Model:
    """It serves as a module's `__deepcopy__`.

    Args:
        memo: By the `id` of the original, the copies that have been made already.
    """
    functions = [one for one in _functions_with_weights(model) if id(one) not in memo]
    # The copies start empty, since what they hold may lead back to them.
    cells = {id(cell): types.CellType() for one in functions for cell in one.__closure__ or ()}
    for one in functions:
        closure = tuple(cells[id(cell)] for cell in one.__closure__ or ())
        memo[id(one)] = types.FunctionType(one.__code__, one.__globals__, closure=closure)
    copied: _Model = _rebuilt(model, memo)
    for one in functions:
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            setattr(memo[id(one)], name, _copy(getattr(one, name), memo))
        for cell in one.__closure__ or ():
            # A closure's other variables, such as a lock or a file, stay shared.
            held = contents_of(cell)
            own = _copy(held, memo) if _leads_to_weights(held) else memo.get(id(held), held)
            cells[id(cell)].cell_contents = own
    return copied


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    if id(value) in memo:
        return memo[id(value)]
    if type(value) is tuple:
        return tuple(_copy(item, memo) for item in value)
    method = getattr(type(value), "__deepcopy__", None)
    is_holder = method is None and may_hold_objects(value) and not isinstance(value, _ROUTINES)
    if method is deep_copy or (is_holder and _leads_to_weights(value)):
        return _rebuilt(value, memo)
    return copy.deepcopy(value, memo)


def _rebuilt(value: Any, memo: dict[int, Any]) -> Any:
    """From the parts that `pickle` would store."""
    parts: list[Any] = [*value.__reduce_ex__(4), None, None, None]
    make, arguments, state, items, entries = parts[:5]
    made = memo[id(value)] = make(*_copy(arguments, memo))
    memo.setdefault(id(memo), []).append(value)  # So that no other object gets its id.
    if state is not None and hasattr(made, "__setstate__"):
        made.__setstate__(_copy(state, memo))
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        for name, one in (attributes or {}).items():
            vars(made)[name] = _copy(one, memo)
        for name, one in slots.items():
            setattr(made, name, _copy(one, memo))
    for item in items or ():
        made.append(_copy(item, memo))
    for key, one in entries or ():
        made[_copy(key, memo)] = _copy(one, memo)
    return made


def _functions_with_weights(model: object) -> list[types.FunctionType]:
    values = _values_in(model)
    return [one for one in values if isinstance(one, types.FunctionType) and _leads_to_weights(one)]


def _leads_to_weights(value: object) -> bool:
    return any(isinstance(one, Parameter) for one in _values_in(value))


def _values_in(holder: object) -> list[object]:
    try:
        return [member.value for member in walk(holder) if member.is_first]
    except ValueError:
        return []  # The copy will be refused in the same way, when its parameters are asked for.

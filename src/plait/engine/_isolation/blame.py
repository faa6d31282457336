"""Tells an example's change to a container from one that another thread has made meanwhile."""

import dis
import gc
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

_MOST_ITEMS = 256  # A larger container holds data, and no models or code.
_READING_METHODS = {"get", "index", "count", "keys", "items", "values", "copy"}


def may_change(roots: Iterable[object], owner: object, name: str, is_inside: bool) -> bool:
    """Whether a function, and its argument, lead to the module and to code that can change it.

    Args:
        is_inside: Whether the container is not the attribute itself, but something in it.
    """
    objects, codes = _reach(roots)
    uses = [code for code in codes if name in code.co_names or name in code.co_consts]
    return id(owner) in objects and any(is_inside or not _only_reads(code, name) for code in uses)


def _reach(roots: Iterable[object]) -> tuple[dict[int, object], list[CodeType]]:
    """A method, or a function of a Python module, counts once some code has its name."""
    objects: dict[int, object] = {}
    codes: list[CodeType] = []
    namespaces: list[ModuleType | type] = []
    waiting = list(roots)
    while waiting:
        if id(value := waiting.pop()) not in objects:
            objects[id(value)] = value
            if isinstance(value, ModuleType | type):
                namespaces += value.__mro__ if isinstance(value, type) else [value]
            elif not isinstance(value, FunctionType):
                held = gc.get_referents(value)
                waiting += filter(gc.is_tracked, held) if len(held) <= 2 * _MOST_ITEMS else ()
            elif not value.__globals__.get("__name__", "").startswith(("plait.", "numpy", "torch")):
                codes += (own := list(_codes_in(value.__code__)))
                waiting += [value.__globals__.get(name) for code in own for name in code.co_names]
                waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if not waiting:
            names = {name for code in codes for name in code.co_names} | {"__call__", "__getitem__"}
            found = [vars(space)[name] for space in namespaces for name in names & set(vars(space))]
            waiting = [each for each in found if id(each) not in objects]
    return objects, codes


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _codes_in(inner)


def _only_reads(code: CodeType, name: str) -> bool:
    """Whether each use of the attribute is as plain as `x.name[key]` or `x.name.get(key)`."""
    steps = list(dis.get_instructions(code))
    for use, first, second in zip(steps, steps[1:], steps[2:], strict=False):
        if use.argval == name and use.opname != "STORE_ATTR":
            is_lookup = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
            is_scan = first.opname in ("CONTAINS_OP", "GET_ITER")
            if not (is_lookup or is_scan or first.argrepr.split(" ")[0] in _READING_METHODS):
                return False
    return True

"""Finds from a function's bytecode which of a module's containers it may change.

That tells an example's change from one that another thread has made meanwhile, and says which large
containers are worth comparing.
"""

import dis
import functools
import gc
import inspect
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_MOST_ITEMS = 256  # A larger container holds data, and no models or code.
_LIBRARIES = "plait.", "numpy", "torch"
# A batcher's requests lead to its model, but run on its own thread, which checks them itself.
_REQUESTS = "plait.parallel._requests"
_READING_METHODS = {"get", "index", "count", "keys", "items", "values", "copy"}
_STORES = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
# Methods that can change a container and leave its length, and functions that do so to an argument.
_WRITING_METHODS = {"fill", "sort", "reverse", "rotate", "update", "clear", "insert", "remove"}
_WRITING_METHODS |= {"pop", "popleft", "popitem", "discard", "appendleft", "put", "move_to_end"}
_WRITING_FUNCTIONS = {"shuffle", "copyto", "at", "out", "fill_diagonal", "heapreplace", "heappop"}


def may_change(roots: Iterable[object], owner: object, name: str, is_inside: bool) -> bool:
    """Whether a function, and its argument, lead to the module and to code that can change it.

    Args:
        is_inside: Whether the container is not the attribute itself, but something in it.
    """
    objects, codes = _reach(roots)
    uses = [code for code in codes if name in code.co_names or name in code.co_consts]
    return id(owner) in objects and any(is_inside or not _only_reads(code, name) for code in uses)


def overwritten(roots: Iterable[object]) -> set[str]:
    """The attributes whose items a function, or the code that it leads to, may replace."""
    uses = [_uses(code) for code in _reach(roots)[1]]
    names = {name for use in uses for name in use.written}
    if any(use.writes_argument for use in uses):
        names.update(*(use.passed for use in uses))
    return names


def _reach(roots: Iterable[object]) -> tuple[dict[int, object], list[CodeType]]:
    """A method, or a function of a Python module, counts once some code has its name."""
    objects: dict[int, object] = {}
    codes: list[CodeType] = []
    namespaces: list[ModuleType | type] = []
    waiting: list[Any] = list(roots)
    while waiting:
        if id(value := waiting.pop()) not in objects:
            objects[id(value)] = value
            kind = type(value)  # `isinstance` would ask a proxy, which may raise.
            if issubclass(kind, ModuleType | type):
                namespaces += value.__mro__ if issubclass(kind, type) else [value]
            elif getattr(kind, "__module__", None) == _REQUESTS:
                pass
            elif kind is not FunctionType:
                held = gc.get_referents(value)
                waiting += filter(gc.is_tracked, held) if len(held) <= 2 * _MOST_ITEMS else ()
            elif not str(value.__globals__.get("__name__")).startswith(_LIBRARIES):
                codes += (own := list(_codes_in(value.__code__)))
                waiting += [value.__globals__.get(name) for code in own for name in code.co_names]
                waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if not waiting:
            names = {name for code in codes for name in code.co_names} | {"__call__", "__getitem__"}
            spaces = [vars(space).copy() for space in namespaces]  # Other threads may add names.
            found = [space[name] for space in spaces for name in names & space.keys()]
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


class _Uses(NamedTuple):
    written: set[str]  # Such as `x`, `a` and `b`, for `x.a.b[i] = y`.
    passed: set[str]  # Attributes that are used whole, as in `f(x.a)`.
    writes_argument: bool


@functools.lru_cache(1024)
def _uses(code: CodeType) -> _Uses:
    steps = list(dis.get_instructions(code))
    # The steps of a chain such as `x.a[i].fill(0)` all start at one place in the source.
    chains: dict[object, list[dis.Instruction]] = {}
    for step in steps:
        chains.setdefault(_start(step), []).append(step)
    stored = {n for chain in chains.values() if any(map(_stores, chain)) for n in _loaded(chain)}
    # Python 3.13 loads two variables in one step, which starts where the first does.
    lines = {_start(step)[0] for step in steps if step.opname in _STORES}
    stored.update(*(s.argval for s in steps if _is_pair(s) and _start(s)[0] in lines))
    in_place = [s for s in steps if s.opname == "BINARY_OP" and s.argrepr.endswith("=")]
    written = stored.union(*(_loaded(chains[_start(step)]) for step in in_place))

    for source, target in reversed(list(itertools.pairwise(steps))):
        name = target.argval[0] if _is_pair(target) else target.argval
        if not target.opname.startswith(("STORE_FAST", "STORE_DEREF")) or name not in written:
            continue
        if source.opname in ("LOAD_ATTR", "BINARY_SUBSCR") or source.argrepr == "[]":
            written.update(_loaded(chains[_start(source)]))  # As in `row = x.a[i]`.
        elif source.opname == "FOR_ITER":
            written.update(_loaded(s for s in steps if _start(s)[0] == _start(source)[0]))

    passed = {
        step.argval
        for before, (*_, step) in itertools.pairwise(chains.values())
        if step.opname == "LOAD_ATTR" and before[0].argval != "len"
    }
    arguments = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}
    keywords = [name for names in code.co_consts if isinstance(names, tuple) for name in names]
    calls = _WRITING_FUNCTIONS & {*code.co_names, *keywords}
    return _Uses(written, passed, bool(calls or stored & arguments))


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _is_pair(step: dis.Instruction) -> bool:
    return step.opname.count("FAST") == 2


def _stores(step: dis.Instruction) -> bool:
    is_method = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
    return step.opname in _STORES or (is_method and step.argval in _WRITING_METHODS)


def _loaded(steps: Iterable[dis.Instruction]) -> list[str]:
    kinds = ("LOAD_ATTR", "LOAD_FAST", "LOAD_DEREF")
    return [s.argval for s in steps if s.opname.startswith(kinds) and isinstance(s.argval, str)]

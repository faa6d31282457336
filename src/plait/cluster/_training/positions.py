"""Notices `shard(range(len(data)))` when each rank has shuffled `data` in its own way.

The positions are alike, so only the lists that the loop's code leads to can show it.
"""

import ast
import contextlib
import functools
import inspect
import numbers
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from plait._base import variables_of
from plait.cluster._training.communicator import Communicator, DisagreementError
from plait.cluster._training.digests import digest_of
from plait.cluster._training.places import syntax_of

_SAMPLES, _MOST_OBJECTS = 16, 2000
_LIBRARIES = {"plait", "numpy", *sys.stdlib_module_names} - {"__main__"}


class _Code(NamedTuple):
    """What a loop or a function mentions: variables, attributes and keys alike."""

    names: frozenset[str] = frozenset()
    # Those that it reads at a position that comes from outside.
    indexed: frozenset[str] = frozenset()


def lists_indexed_by(batches: Iterable[Any], caller: FrameType) -> dict[str, Any]:
    """If `batches` are positions: the lists that the loop, or what it calls, may look them up in.

    Those are the ones that its code indexes, and those that end where the positions do.
    """
    if (positions := _as_range(batches)) is None:
        return {}
    code = _code_at(caller.f_code.co_filename, caller.f_lineno)
    scope = ChainMap(variables_of(caller), caller.f_globals)
    reached, indexed = _reach([(name, scope.get(name)) for name in sorted(code.names)], code)
    return {
        path: value
        for path, value in reached.items()
        if value is not batches
        and _is_list(value)
        and (
            path.rpartition(".")[2] in indexed
            or (positions and abs(len(value) - positions.stop) < positions.step)
        )
    }


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _as_range(batches: Iterable[Any]) -> range | None:
    """An empty one stands for positions that are in no order, or that come in groups."""
    if isinstance(batches, range):
        return batches
    listed: Any = batches
    first, depth = listed, 0
    while (isinstance(first, range) or _is_list(first)) and depth < 2:
        first, depth = next(iter(first), None), depth + 1
    if not isinstance(first, numbers.Integral):
        return None
    ends: object = (first, listed[-1]) if type(first) is type(listed[-1]) else None
    return range(len(listed) if ends == (0, len(listed) - 1) else 0)


def _reach(roots: list[tuple[str, Any]], code: _Code) -> tuple[dict[str, Any], set[str]]:
    """By path, what the code leads to. An attribute counts once some code has its name."""
    reached: dict[str, Any] = {}
    names, indexed = {"__call__", "__getitem__", *code.names}, set(code.indexed)
    seen, waiting, count = set[tuple[int, str]](), roots, -1
    while count < len(seen) < _MOST_OBJECTS:
        count = len(seen)
        for path, value in waiting:
            if value is None or (key := (id(value), path.rpartition(".")[2])) in seen:
                continue
            seen.add(key)
            reached[path] = value
            if isinstance(value, FunctionType) and _is_the_users(value.__module__):
                own = _code_at(value.__code__.co_filename, value.__code__.co_firstlineno)
                names, indexed = names | own.names, indexed | own.indexed
        waiting = [pair for each in reached.items() for pair in _members(*each, names)]
    return {path: _as_array(value) for path, value in reached.items()}, indexed


def _members(path: str, value: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """It runs none of the script's code, not even a property."""
    kind, spaces = type(value), list[Mapping[Any, Any]]()
    if kind is MethodType:
        yield from [(f"{path}.__self__", value.__self__), (f"{path}.__func__", value.__func__)]
    elif kind is functools.partial:
        given = [value.func, *value.args, *value.keywords.values()]
        yield from ((f"{path}.{index}", each) for index, each in enumerate(given))
    elif kind in (property, staticmethod, classmethod):
        yield f"{path}.__func__", value.fget if kind is property else value.__func__
    elif kind is FunctionType:
        spaces = [vars(value)]  # A decorator's `__wrapped__`.
        if _is_the_users(value.__module__):
            with contextlib.suppress(ValueError):  # A variable of its closure is not set yet.
                spaces += inspect.getclosurevars(value)[:1]
            own = _code_at(value.__code__.co_filename, value.__code__.co_firstlineno).names
            spaces.append({name: value.__globals__.get(name) for name in own})
    elif issubclass(kind, dict):
        spaces = [{name: dict.get(value, name) for name in names}]
    elif kind is not ModuleType or _is_the_users(value.__name__):
        classes = value.__mro__ if issubclass(kind, type) else kind.__mro__
        spaces = [vars(each) for each in classes if _is_the_users(each.__module__)]
        spaces += [vars(value)] if kind.__dictoffset__ else []
    for space in spaces:
        found = sorted(space.keys() & {*names, "__wrapped__"})
        yield from ((f"{path}.{name}", space[name]) for name in found)


def _is_the_users(module: object) -> bool:
    """PyTorch's data sets count, but the rest of it would take long to follow."""
    name = str(module)
    if name.partition(".")[0] == "torch":
        return name.startswith("torch.utils.data")
    return name.partition(".")[0] not in _LIBRARIES


def _as_array(value: Any) -> Any:
    if type(value).__module__ == "torch" and type(value).__name__ == "Tensor":
        with contextlib.suppress(RuntimeError, TypeError):  # It is on a GPU, or is being trained.
            return value.numpy()
    return value


@functools.cache
def _code_at(file: str, line: int) -> _Code:
    """That of the innermost statement there. A function begins at its first decorator."""
    around = [
        node
        for node in _statements_of(file)
        if min(n.lineno for n in [node, *getattr(node, "decorator_list", ())]) <= line
        and line <= (node.end_lineno or node.lineno)
    ]
    if not around:
        return _Code()
    nodes = list(ast.walk(statement := max(around, key=lambda node: node.lineno)))
    given = {"shard", *(node.arg for node in nodes if isinstance(node, ast.arg))} - {"self"}
    given |= _names_in(statement.target) if isinstance(statement, ast.For) else set()
    for node in nodes:
        match node:
            case (
                ast.For(target, source)
                | ast.comprehension(target, source)
                | ast.Assign([target], source)
            ) if given & _names_in(source):
                given |= _names_in(target)
    indexed = (
        _name_of(node.value)
        for node in nodes
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Load)
        and given & _names_in(node.slice)
    )
    return _Code(frozenset(_names_in(statement)), frozenset(filter(None, indexed)))


@functools.cache
def _statements_of(file: str) -> list[ast.stmt]:
    return [node for node in syntax_of(file) if isinstance(node, ast.stmt)]


def _names_in(tree: ast.AST) -> set[str]:
    return set(filter(None, map(_name_of, ast.walk(tree))))


def _name_of(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return None


class Positions:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._unrelated: set[tuple[str, str]] = set()  # Lines, and their lists of other items.

    def require_one_order(self, lists: Mapping[str, Any], line: str) -> None:
        """Raise if the ranks have a list's items in different orders. All call this together."""
        samples = {
            name: [digest_of(item).value for item in items[:: 1 + len(items) // _SAMPLES]]
            for name, items in lists.items()
            if (line, name) not in self._unrelated
        }
        first, *others = self._comm.gather(samples)
        for name in first:
            if all(name in o for o in others) and any(o[name] != first[name] for o in others):
                self._require_other_items(name, lists[name], line)

    def _require_other_items(self, name: str, items: Any, line: str) -> None:
        digests = [digest_of(item).value for item in items]
        # Flags that each rank sets at its own positions also look like one shuffled list.
        varied = len(set(digests)) > max(2, len(digests) // 2)
        if set(self._comm.gather((varied, sum(digests)))) == {(True, sum(digests))}:
            raise DisagreementError(
                f"[shard] expected positions in one list at {line}, but the ranks have the items "
                f"of {name!r} in different orders; give shard the batches themselves, or shuffle "
                "with a fixed seed, as random.Random(epoch) does"
            )
        self._unrelated.add((line, name))

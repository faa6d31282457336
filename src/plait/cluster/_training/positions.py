"""Notices `shard(range(len(data)))` when each rank has shuffled `data` in its own way.

The positions are alike, so only the caller's variables show it.
"""

import ast
import functools
import inspect
from collections import ChainMap
from collections.abc import Mapping
from types import FrameType
from typing import Any

import numpy as np

from plait.cluster._training.communicator import Communicator, DisagreementError
from plait.cluster._training.digests import digest_of
from plait.cluster._training.places import syntax_of

_SAMPLES = 16


def lists_indexed_by(positions: range, caller: FrameType) -> dict[str, Any]:
    """Those that the caller's loop indexes, or uses and that end where `positions` does."""
    lists, scope = {}, ChainMap(caller.f_locals, caller.f_globals)
    for name, is_indexed in _variables_at(caller.f_code.co_filename, caller.f_lineno).items():
        first, *attributes = name.split(".")
        value = scope.get(first)
        for attribute in attributes:
            value = inspect.getattr_static(value, attribute, None)  # It runs no property.
        if (isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)) and (
            is_indexed or abs(len(value) - positions.stop) < positions.step
        ):
            lists[name] = value
    return lists


@functools.cache
def _variables_at(file: str, line: int) -> dict[str, bool]:
    """Those of the statement there, and whether it indexes each by the variable of its loop."""
    statements = (node for node in syntax_of(file) if isinstance(node, ast.stmt))
    around = [s for s in statements if s.lineno <= line <= (s.end_lineno or s.lineno)]
    if not around:
        return {}
    counters = _names_in(around[-1].target) if isinstance(around[-1], ast.For) else set()
    indexed = {
        ast.unparse(node.value)
        for node in ast.walk(around[-1])
        if isinstance(node, ast.Subscript) and counters & _names_in(node.slice)
    }
    return {name: name in indexed for name in sorted(_names_in(around[-1]))}


def _names_in(tree: ast.AST) -> set[str]:
    return {ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Name | ast.Attribute)}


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

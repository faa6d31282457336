"""How much memory a suspended example holds. It is asked only when a pool has run out."""

import gc
import math
from types import FrameType, FunctionType, ModuleType
from typing import Any

from plait import _core
from plait._base import variables_of

_MOST_OBJECTS = 100_000  # An example may refer to a whole data set.


def bytes_held_by(frame: FrameType | None) -> int:
    """An estimate, from the tensors and caches that the variables of these frames lead to."""
    found: list[Any] = []
    while frame is not None:
        if frame.f_globals.get("__package__") != __package__:  # The runner leads to every example.
            found += variables_of(frame).values()
        frame = frame.f_back
    seen, total = set[int](), 0
    for value in found:
        if id(value) in seen or issubclass(kind := type(value), type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        if issubclass(kind, _core.Handle):
            total += 0 if value._is_parameter else 4 * math.prod(value._shape)
        elif str(kind.__module__).startswith("plait") and hasattr(kind, "nbytes"):
            total += value.nbytes
        elif len(found) < _MOST_OBJECTS:
            found += gc.get_referents(value)
    return total

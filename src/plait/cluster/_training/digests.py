"""Digests by which ranks compare their batches. A batch may be any object, of any size."""

import collections
import contextlib
import hashlib
import io
import itertools
import numbers
import pickle
import types
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from plait import _core

_MOST_BYTES = 1 << 18
_MOST_OBJECTS = 4096
_MOST_PARTS = 32
# The work of a digest is counted in bytes of a pickle.
_LEAST_WORK, _WORK_OF_SAMPLES = 1 << 6, 1 << 15


class Digest(NamedTuple):
    value: int
    work: int


class DataPickler(pickle.Pickler):
    """It refuses a parameter, whose values change, and whose copy would not be trained."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, _core.Handle) and value._is_parameter:
            raise pickle.PicklingError("it holds a parameter")
        return NotImplemented


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise OverflowError
        return super().write(data)


def digest_of(value: object) -> Digest:
    """Of its pickle, or of samples of it if it is large or does not pickle."""
    pickler = DataPickler(file := _SmallFile(), protocol=5)
    pickler.fast = True  # With no memo, it does not matter which equal objects are one object.
    try:
        pickler.dump(value)
        data, work = file.getvalue(), max(file.tell(), _LEAST_WORK)
    except Exception:
        data, work = ascii(_samples(value, _MOST_OBJECTS)).encode(), _WORK_OF_SAMPLES
    return Digest(int.from_bytes(hashlib.sha256(data).digest()[:8]), min(work, _WORK_OF_SAMPLES))


def _samples(value: Any, budget: int) -> object:
    if value is None or isinstance(value, numbers.Number):
        return value
    if isinstance(value, str | bytes | bytearray):
        return len(value), value[:: 1 + len(value) // _MOST_OBJECTS]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        # An odd stride does not keep to one column of a matrix whose width is a power of two.
        elements = value.flat[:: value.size // _MOST_OBJECTS | 1]
        return value.shape, hashlib.sha256(elements.tobytes()).hexdigest()
    if isinstance(value, _core.Handle):
        return value._shape if value._is_parameter else _samples(value._read(), budget)
    parts = _parts(value) if budget else ()
    chosen = list(itertools.islice(parts, _MOST_PARTS))
    share = budget * 9 // 10 // max(len(chosen), 1)
    return type(value).__name__, len(parts), [_samples(part, share) for part in chosen]


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return value
    if isinstance(value, type | types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.FunctionType):
        return [value.__qualname__, value.__defaults__, value.__closure__]
    with contextlib.suppress(Exception):
        if isinstance(value, types.CellType):
            return [value.cell_contents]
        if isinstance(value, np.ndarray):
            return value.ravel()
        return value.__reduce_ex__(4)[1:3]  # type: ignore[no-any-return]
    return getattr(value, "__dict__", {}).values()

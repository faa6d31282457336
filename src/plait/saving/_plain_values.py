"""Numbers, strings, arrays and containers of them, stored as JSON in an array of bytes.

JSON has no tuples, sets or keys other than strings. So a list is written as itself, and any other
container as an object that names its kind: `{"dict": [[key, value], ...]}` or `{"tuple": [...]}`.

Version 2 added deques, and arrays as `{"array": [dtype, shape, offset]}`. Their elements follow the
JSON and a zero byte, so a replay buffer of any length is one entry of its file.
"""

import json
import math
from collections import deque
from typing import Any

import numpy as np

from plait._base import Array, describe

VALUES_KEY, VALUES_VERSIONS = "plait_values", ("1", "2")
_CONTAINERS = {"dict": dict, "tuple": tuple, "set": set, "frozenset": frozenset}
_ARRAY_KINDS = "biufcSU"


class Encoder:
    """Encodes the values of one file, which gets the lowest version that can hold them."""

    def __init__(self) -> None:
        self.metadata: dict[str, str] = {}
        self._elements = bytearray()

    def encode(self, name: str, value: object) -> Array:
        self._elements = bytearray()
        try:
            text = json.dumps(self._tagged(name, value)).encode()
        except RecursionError:
            raise ValueError(f"[save] expected {name!r} to be a tree, got a cycle") from None
        self._elements[:0] = text + b"\0" if self._elements else text
        return np.frombuffer(self._elements, np.uint8)

    def _tagged(self, name: str, value: Any) -> object:
        if isinstance(value, np.bool_ | np.integer | np.floating):
            return float(value) if isinstance(value, np.floating) else value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list):
            return [self._tagged(name, item) for item in value]
        if isinstance(value, dict):
            return {"dict": [[self._tagged(name, x) for x in pair] for pair in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [self._tagged(name, item) for item in value]}
        if isinstance(value, set | frozenset):  # Sorted, so that equal sets give equal files.
            kind = "set" if isinstance(value, set) else "frozenset"
            return {kind: sorted((self._tagged(name, item) for item in value), key=repr)}
        self.metadata[VALUES_KEY] = VALUES_VERSIONS[-1]
        if isinstance(value, deque):
            return {"deque": [[self._tagged(name, item) for item in value], value.maxlen]}
        is_array = isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray)
        if is_array and value.dtype.kind in _ARRAY_KINDS:
            offset = len(self._elements)
            self._elements += value.tobytes()
            return {"array": [value.dtype.str, value.shape, offset]}
        raise TypeError(
            f"[save] expected {name!r} to be a module, an optimizer, a parameter, a generator, or "
            "a plain value made of numbers, strings, arrays, lists, tuples, deques, sets and "
            f"dicts, got {describe(value)}; a module or a generator needs a top-level key of its "
            "own, and a tensor needs item() or numpy()"
        )


def decode_value(name: str, array: Array) -> Any:
    text, _, elements = array.tobytes().partition(b"\0")

    def untagged(tagged: dict[str, Any]) -> object:
        [(kind, items)] = tagged.items()
        if kind == "array":
            return _array_in(elements, *items)
        return deque(*items) if kind == "deque" else _CONTAINERS[kind](items)

    try:
        return json.loads(text, object_hook=untagged)
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError, RecursionError):
        raise ValueError(f"[load] expected {name} to hold a plain value, got other bytes") from None


def _array_in(elements: bytes, dtype: str, shape: list[int], offset: int) -> Array:
    if np.dtype(dtype).kind not in _ARRAY_KINDS or min(shape, default=0) < 0:
        raise ValueError
    count = math.prod(map(int, shape))
    return np.frombuffer(elements, dtype, count, offset).reshape(shape).copy()

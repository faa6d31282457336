"""Numbers, strings and containers of them, stored as JSON in an array of bytes.

JSON has no tuples, sets or keys other than strings. So a list is written as itself, and any other
container as an object that names its kind: `{"dict": [[key, value], ...]}` or `{"tuple": [...]}`.
"""

import json
from typing import Any

import numpy as np

from plait._base import Array, describe

_CONTAINERS = {"dict": dict, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode_value(name: str, value: object) -> Array:
    try:
        return np.frombuffer(json.dumps(_tagged(name, value)).encode(), np.uint8)
    except RecursionError:
        raise ValueError(f"[save] expected {name!r} to be a tree, got a cycle") from None


def decode_value(name: str, array: Array) -> Any:
    try:
        return json.loads(array.tobytes(), object_hook=_untagged)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"[load] expected {name} to hold a plain value, got other bytes") from None


def _tagged(name: str, value: Any) -> object:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return float(value) if isinstance(value, np.floating) else value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_tagged(name, item) for item in value]
    if isinstance(value, dict):
        return {"dict": [[_tagged(name, k), _tagged(name, v)] for k, v in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_tagged(name, item) for item in value]}
    if isinstance(value, set | frozenset):  # Sorted, so that equal sets give equal files.
        kind = "set" if isinstance(value, set) else "frozenset"
        return {kind: sorted((_tagged(name, item) for item in value), key=repr)}
    raise TypeError(
        f"[save] expected {name!r} to be a module, an optimizer, a parameter, an array, or a plain "
        f"value made of numbers, strings, lists, tuples, sets and dicts, got {describe(value)}; "
        "a module or an array needs a top-level key of its own, and a tensor needs item()"
    )


def _untagged(tagged: dict[str, Any]) -> object:
    [(kind, items)] = tagged.items()
    return _CONTAINERS[kind](items)

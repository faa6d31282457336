"""Between DyNet's text files and safetensors. Arrays have the shapes that `as_array` gives."""

import json
from collections.abc import Collection
from pathlib import Path

import numpy as np

from plait._base import Array
from plait.dynet._expressions.arguments import MOST_AXES
from plait.dynet._files.text_files import Record, read_records, write_records
from plait.dynet._model.initializers import flip_rows
from plait.io import read_arrays, write_arrays

# Safetensors keeps no order, and DyNet loads by position. So the metadata under this key lists
# [name, is a table, key of the values, key of the gradient or null] for each entry.
_ENTRIES = "dynet_entries_v1"


def _flip(array: Array, is_table: bool) -> Array:
    return flip_rows(array) if is_table else array.T


def text_to_safetensors(source: Path, target: Path) -> int:
    """Returns the number of entries."""
    arrays: dict[str, Array] = {}

    def add(key: str, array: Array, is_table: bool) -> str:
        if key in arrays:  # A file that was appended to can repeat a name.
            key = f"{key} #{len(arrays)}"
        arrays[key] = _flip(array, is_table)
        return key

    entries = [
        (
            name,
            is_table,
            add(name, values, is_table),
            None if gradient is None else add(f"{name} gradient", gradient, is_table),
        )
        for is_table, name, values, gradient in read_records(source)
    ]
    if not entries:
        raise ValueError(f"[convert] expected parameters in {source}, got an empty file")
    write_arrays(target, arrays, {_ENTRIES: json.dumps(entries)})
    return len(entries)


def safetensors_to_text(source: Path, target: Path, tables: Collection[str] = ()) -> int:
    """A file that did not come from DyNet is written in the order of its names.

    Its arrays named in `tables` become lookup parameters. Returns the number of entries.
    """
    arrays, metadata = read_arrays(source)
    if unknown := set(tables) - set(arrays):
        raise ValueError(f"[convert] expected an array of {source}, got {min(unknown)!r}")

    def take(key: str, is_table: bool) -> Array:
        array = np.atleast_1d(arrays[key]).astype(np.float32)
        if not 1 + is_table <= array.ndim <= MOST_AXES:
            raise ValueError(f"DyNet cannot hold {key!r}, of shape {array.shape}")
        return _flip(array, is_table)

    plain = [("/" + key.lstrip("/"), key in tables, key, None) for key in sorted(arrays)]
    try:
        entries = json.loads(metadata[_ENTRIES]) if _ENTRIES in metadata else plain
        records = [
            Record(is_table, str(name), take(key, is_table), gradient and take(gradient, is_table))
            for name, is_table, key, gradient in entries
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"[convert] expected a model in {source}, got: {error}") from None
    write_records(target, records)
    return len(records)

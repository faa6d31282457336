"""The header of a safetensors file.

A file is the header's length in eight bytes, the header in JSON, and then the arrays' bytes. plait
reads and writes it itself, in pieces. The `safetensors` library holds a whole file in memory, and
aborts the process when it cannot.
"""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from plait._base import Array

# Other readers refuse a longer header.
_MOST_HEADER_BYTES = 100_000_000
_METADATA = "__metadata__"
_DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPE_CODES = {name: code for code, name in _DTYPE_NAMES.items()}


class StoredArray(NamedTuple):
    """What an array in a file is, and which bytes of the file hold it."""

    dtype_name: str  # NumPy's name, or the file's own for a dtype that plait cannot read.
    shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def readable(self) -> bool:
        return self.dtype_name in _DTYPE_CODES

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        name = "uint16" if self.dtype_name == "bfloat16" else self.dtype_name
        return np.dtype(name).newbyteorder("<")

    @property
    def dtype(self) -> np.dtype[Any]:
        """What it is read as. NumPy lacks bfloat16, and float32 holds each such number exactly."""
        widened = self.dtype_name == "bfloat16" or not self.readable
        return np.dtype("float32" if widened else self.dtype_name)


def format_header(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> bytes:
    """The start of a file in which `arrays` follow, in the order given."""
    header: dict[str, Any] = {_METADATA: dict(metadata)}
    offset = 0
    for name, array in arrays.items():
        span = [offset, offset := offset + array.nbytes]
        code = _DTYPE_CODES[array.dtype.name]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MOST_HEADER_BYTES:
        raise ValueError(
            f"[save] expected at most {_MOST_HEADER_BYTES:,} bytes of names and metadata, "
            f"got {len(text):,}; store long text as an array"
        )
    return len(text).to_bytes(8, "little") + text


def check_storable(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    if _METADATA in arrays:
        raise ValueError(f"[save] expected any name but {_METADATA}, which safetensors reserves")
    for text in [*arrays, *metadata, *metadata.values()]:
        if not isinstance(text, str):
            raise TypeError(f"[save] expected strings for names and metadata, got {text!r}")
    for name, array in arrays.items():
        if array.dtype.name not in _DTYPE_CODES:
            raise ValueError(
                f"[save] expected {name} to have a dtype that safetensors has, got {array.dtype}"
            )


def read_header(file: BinaryIO) -> tuple[dict[str, StoredArray], dict[str, str]]:
    """The arrays by name, and the metadata. If they do not fit the file, it raises ValueError."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if length > min(size - 8, _MOST_HEADER_BYTES):
        raise ValueError("it does not begin with a whole header")
    try:
        header = json.loads(file.read(length).decode())
        metadata = header.pop(_METADATA, None) or {}
        arrays = {name: _stored_array(header[name], 8 + length) for name in sorted(header)}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise TypeError
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError("its header is malformed") from None
    end = 8 + length
    for start, stop in sorted((array.start, array.stop) for array in arrays.values()):
        if start != end:
            raise ValueError("its arrays overlap or leave a gap")
        end = stop
    if end != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {end:,}")
    return arrays, metadata


def _stored_array(entry: dict[str, Any], data_start: int) -> StoredArray:
    code, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, stop, stop - start)):
        raise ValueError
    name = _DTYPE_NAMES.get(code, code.upper())
    array = StoredArray(name, shape, data_start + start, data_start + stop)
    if array.readable and (
        len(shape) > 64 or math.prod(shape) * array.stored_dtype.itemsize != stop - start
    ):
        raise ValueError
    return array

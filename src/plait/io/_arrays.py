"""Safetensors files, with a format version and checksums in their metadata."""

import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from plait._base import Array
from plait.io._atomic import replacing
from plait.io._safetensors import check_storable, format_header, read_header

FORMAT_VERSION = "2"
_VERSION_KEY, _CHECKSUMS_KEY = "plait_format", "plait_crc32"
_PIECE_BYTES = 1 << 20


def write_arrays(
    path: str | os.PathLike[str],
    arrays: Mapping[str, NDArray[Any]],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a safetensors file as `plait.save` does: atomically, and with checksums.

    The same arrays and metadata always give the same bytes.
    """
    whole = {name: np.asarray(array) for name, array in arrays.items()}
    write_in_pieces(path, whole, lambda name: [whole[name]], metadata)


def write_in_pieces(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Array],
    pieces_of: Callable[[str], Iterable[Array]],
    metadata: Mapping[str, str] | None,
) -> None:
    """`arrays` give only shapes and dtypes, and `pieces_of(name)` gives the elements in order."""
    metadata = {**(metadata or {}), _VERSION_KEY: FORMAT_VERSION}
    check_storable(arrays, metadata)
    # With the widest elements first, every array is aligned for readers that map the file.
    arrays = {n: arrays[n] for n in sorted(arrays, key=lambda n: (-arrays[n].itemsize, n))}

    def header(checksums: Mapping[str, int]) -> bytes:
        listed = [_metadata_checksum(metadata), *(checksums[name] for name in sorted(arrays))]
        text = " ".join(f"{checksum:08x}" for checksum in listed)
        return format_header(arrays, {**metadata, _CHECKSUMS_KEY: text})

    checksums = {name: _label_checksum(name, a.dtype.name, a.shape) for name, a in arrays.items()}
    header_length = len(header(checksums))
    with replacing(path) as file:
        file.seek(header_length)
        for name in arrays:
            for piece in itertools.chain.from_iterable(map(_little_endian_pieces, pieces_of(name))):
                checksums[name] = zlib.crc32(piece, checksums[name])
                file.write(piece)
        file.seek(0)
        file.write(header(checksums))


def read_arrays(path: str | os.PathLike[str]) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The arrays and the metadata of a safetensors file, from plait or from another library.

    bfloat16 arrays are read as float32. A damaged file raises `ValueError`.
    """
    with open_arrays(path) as file:
        return {name: file.read(name) for name in file.arrays}, file.metadata


@contextmanager
def open_arrays(path: str | os.PathLike[str]) -> Iterator["ArrayFile"]:
    with open(os.fspath(path), "rb") as file:
        yield ArrayFile(file)


class ArrayFile:
    """An open safetensors file. An array is read, and checked for damage, only when asked for.

    Attributes:
        arrays: The shape and dtype of each array, by name.
        is_plaits: Whether plait wrote it.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.path = file, file.name
        try:
            self.arrays, self.metadata = read_header(file)
        except ValueError as error:
            raise self._not_whole(str(error)) from None
        self.is_plaits = _VERSION_KEY in self.metadata
        self._checksums: dict[str, str] = {}
        version, checksums = self.metadata.get(_VERSION_KEY, "1"), self.metadata.get(_CHECKSUMS_KEY)
        if version == FORMAT_VERSION:
            first, *others = (checksums or "").split(" ")
            self._compare("the metadata", first, _metadata_checksum(self.metadata))
            if len(others) != len(self.arrays):
                raise self._not_whole(f"{len(self.arrays)} arrays have {len(others)} checksums")
            self._checksums = dict(zip(self.arrays, others, strict=True))
        elif version != "1":
            raise ValueError(
                f"[load] expected format 1 or {FORMAT_VERSION}, got {version!r} in {self.path}; "
                "a newer plait wrote it"
            )
        elif checksums is not None:
            self._compare("the arrays", checksums, self._format_1_checksum())

    def check_version(self, what: str, key: str, known: tuple[str, ...]) -> None:
        """For a format within the file, whose version is in the metadata unless it is the first."""
        if (version := self.metadata.get(key, known[0])) not in known:
            raise ValueError(
                f"[load] expected {what} of version {' or '.join(known)}, got {version!r} in "
                f"{self.path}; a newer plait wrote it"
            )

    def read(self, name: str) -> Array:
        array = np.empty(self.arrays[name].shape, self.arrays[name].dtype)
        self.read_into(name, array)
        return array

    def read_into(self, name: str, target: Array) -> None:
        """Fill a contiguous array of the stored shape, converting to its dtype."""
        unfilled = target.reshape(-1)
        for values in self.read_in_pieces(name):
            unfilled[: len(values)] = values
            unfilled = unfilled[len(values) :]

    def read_in_pieces(self, name: str, length: int | None = None) -> Iterator[Array]:
        """Its elements in order, `length` at a time. Damage is found only after the last piece."""
        stored = self.arrays[name]
        if not stored.readable:
            raise ValueError(
                f"[load] expected {name} to be bfloat16 or to have one of NumPy's dtypes, "
                f"got {stored.dtype_name} in {self.path}"
            )
        checksum = _label_checksum(name, stored.dtype_name, stored.shape)
        size = length * stored.stored_dtype.itemsize if length else _PIECE_BYTES
        for piece in self._pieces(name, size):
            if self._checksums:
                checksum = zlib.crc32(piece, checksum)
            values = np.frombuffer(piece, stored.stored_dtype)
            if stored.dtype_name == "bfloat16":  # It is the upper half of a float32.
                values = (values.astype(np.uint32) << 16).view(np.float32)
            yield values
        if self._checksums:
            self._compare(name, self._checksums[name], checksum)

    def _pieces(self, name: str, size: int = _PIECE_BYTES) -> Iterator[bytes]:
        start, stop = self.arrays[name].start, self.arrays[name].stop
        for offset in range(start, stop, size):
            self._file.seek(offset)  # Another array may have been read since the last piece.
            length = min(size, stop - offset)
            if len(piece := self._file.read(length)) < length:
                raise self._not_whole("it was cut short while it was being read")
            yield piece

    def _format_1_checksum(self) -> int:
        """That format has one checksum for all the arrays, so all must be read to check it."""
        checksum = 0
        for name, stored in self.arrays.items():
            checksum = zlib.crc32(stored.dtype_name.encode(errors="replace"), checksum)
            for piece in self._pieces(name):
                checksum = zlib.crc32(piece, checksum)
        return checksum

    def _compare(self, what: str, expected: str, found: int) -> None:
        if f"{found:08x}" != expected:
            raise ValueError(
                f"[load] expected checksum {expected[:8]} for {what}, got {found:08x}: "
                f"{self.path} is damaged"
            )

    def _not_whole(self, reason: str) -> ValueError:
        return ValueError(f"[load] expected a whole safetensors file, got {self.path}: {reason}")


def _little_endian_pieces(array: Array) -> Iterator[bytes]:
    """Its bytes in row-major order, without a copy of the whole array."""
    elements = array.reshape(-1) if array.flags.c_contiguous else array.flat
    count = _PIECE_BYTES // array.itemsize
    for start in range(0, array.size, count):
        piece = elements[start : start + count]
        yield piece.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def _label_checksum(name: str, dtype_name: str, shape: Iterable[int]) -> int:
    """Where an array's checksum starts. One wrong letter here could turn floats into integers."""
    return zlib.crc32(json.dumps([name, dtype_name, list(shape)]).encode())


def _metadata_checksum(metadata: Mapping[str, str]) -> int:
    others = {key: value for key, value in metadata.items() if key != _CHECKSUMS_KEY}
    return zlib.crc32(json.dumps(others, sort_keys=True).encode())

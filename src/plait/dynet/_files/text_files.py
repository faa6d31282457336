"""DyNet's text model files.

An entry is a header, a line of values in column-major order, and perhaps a line of gradients:

    #Parameter# /name {2,3} 97 ZERO_GRAD
"""

import math
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

from plait._base import Array
from plait.dynet._expressions.arguments import MOST_AXES, MOST_ELEMENTS, Shape
from plait.dynet._expressions.errors import ModelError, UnreadableFileError
from plait.dynet._files.number_lines import BYTES_A_NUMBER, parse_numbers, write_numbers
from plait.io.internal import replacing

FileName = str | bytes | os.PathLike[str]

_HEADER = re.compile(
    r"#(?P<table>Lookup)?Parameter#\s+(?P<name>\S.*?)\s+\{(?P<dim>\d{1,10}(,\d{1,10})*)\}"
    r"\s+(?P<bytes>\d{1,20})(\s+(?P<gradient>ZERO|FULL)_GRAD)?",
    re.ASCII,
)
_WHOLE_NUMBER = re.compile(rb"[-+](\d\.\d{8}e[-+]\d\d|inf|nan)")
_LONGEST_HEADER = 1 << 13


class Record(NamedTuple):
    """One entry. The arrays are in the core's order of axes, so a table's rows come first."""

    is_table: bool
    name: str
    values: Array
    gradient: Array | None = None

    @property
    def dim(self) -> Shape:
        return self.values.shape[::-1]


def file_name_of(name: str) -> str:
    """A space would split the header, and DyNet could not read the file."""
    return re.sub(r"\s", lambda space: urllib.parse.quote(space[0]), name)


def write_records(path: FileName, records: Iterable[Record], append: bool = False) -> None:
    """Unless it appends, the old file stays until the new one is whole."""
    with open(path, "ab") if append else replacing(os.fsdecode(path)) as file:
        for record in records:
            arrays = [array for array in (record.values, record.gradient) if array is not None]
            kind = "#LookupParameter#" if record.is_table else "#Parameter#"
            size = len(arrays) * (BYTES_A_NUMBER * record.values.size + 1)
            state = "ZERO_GRAD" if record.gradient is None else "FULL_GRAD"
            dim = ",".join(map(str, record.dim))
            file.write(f"{kind} {file_name_of(record.name)} {{{dim}}} {size} {state}\n".encode())
            for array in arrays:
                write_numbers(file, array.ravel())


def read_records(
    path: FileName, wanted: Callable[[str], bool] = lambda name: True
) -> Iterator[Record]:
    """The entries whose names are wanted. The others' numbers are not parsed."""
    try:
        with open(path, "rb", 1 << 20) as file:
            yield from _Reader(file, os.fsdecode(path)).records(wanted)
    except OSError as error:
        unreadable = UnreadableFileError(
            f"[load] expected a model file, got {os.fsdecode(path)!r}: {error.strerror}"
        )
        raise unreadable from error


def old_format_error(path: str) -> ModelError:
    return ModelError(
        f"[load] expected a model of DyNet 2, got one of DyNet 1, a Boost archive ({path}); "
        "load it with DyNet 1, and bring the weights over with as_array() and set_value()"
    )


class _Reader:
    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path, self._line = file, path, 0
        self._size = os.fstat(file.fileno()).st_size

    def records(self, wanted: Callable[[str], bool]) -> Iterator[Record]:
        while raw := self._next_line(_LONGEST_HEADER):
            if not (text := raw.decode("utf-8-sig", "replace").strip()):
                continue
            if b"serialization::archive" in raw[:64]:
                raise old_format_error(self._path)
            if not (header := _HEADER.fullmatch(text)):
                raise self._error("a header such as '#Parameter# /_0 {2,3} 97 ZERO_GRAD'", text)
            dim = tuple(map(int, header["dim"].split(",")))
            if len(dim) > MOST_AXES or math.prod(filter(None, dim)) > MOST_ELEMENTS**2 // 16:
                raise self._error(f"a shape of at most {MOST_AXES} axes that fits in memory", text)
            count = 1 if header["gradient"] == "ZERO" else 2
            lines = self._lines(count, math.prod(dim), int(header["bytes"]))
            if wanted(name := file_name_of(header["name"])):
                arrays = [self._numbers(line, dim, name) for line in lines]
                yield Record(bool(header["table"]), name, *arrays)

    def _next_line(self, limit: int = -1) -> bytes:
        self._line += 1
        return self._file.readline(limit)

    def _lines(self, count: int, numbers: int, claimed: int) -> list[bytes]:
        """`claimed` is the header's byte count, which is only a hint.

        DyNet counts 16 bytes even for `-inf` and `-nan`, and an editor may change the line ends.
        """
        left, needed = self._size - self._file.tell(), count * (2 * numbers - 1)
        if needed > left:
            raise self._error(f"the {needed} bytes that the header promises", f"{left}: cut off?")
        lines = [self._next_line() for _ in range(count)]
        if numbers and not lines[-1].endswith(b"\n"):
            words = lines[-1].split()
            ends_well = len(words) >= numbers and (
                lines[-1][-1:].isspace()
                or _WHOLE_NUMBER.fullmatch(words[-1])
                or sum(map(len, lines)) >= claimed - 1
            )
            if not ends_well:
                raise self._error("a whole last line", "a file that is cut off")
        return lines

    def _numbers(self, line: bytes, dim: Shape, name: str) -> Array:
        wanted = f"{math.prod(dim)} numbers for {name}"
        try:
            numbers = parse_numbers(line)
        except ValueError:
            raise self._error(wanted, "text that is not a number") from None
        if numbers.size != math.prod(dim):
            raise self._error(wanted, str(numbers.size))
        return numbers.reshape(dim[::-1])

    def _error(self, wanted: str, found: str) -> ModelError:
        shown = found[:80] if found.isprintable() else repr(found[:40])
        return ModelError(
            f"[load] expected {wanted}, got {shown} ({self._path}, line {self._line})"
        )


def read_record(path: FileName, key: str, is_table: bool) -> Record:
    """The first entry of that name and kind."""
    for record in read_records(path, file_name_of(key).__eq__):
        if record.is_table == is_table:
            return record
    kind = "table" if is_table else "parameter"
    raise ModelError(f"[load] expected a {kind} named {key!r}, got none in {os.fsdecode(path)}")


def checked_key(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"[save] expected a key that is a string, got {key!r}")
    if key and not key.startswith("/"):
        raise ValueError(f"[save] expected a key that starts with '/', got {key!r}")
    return key

"""The lines of a text file, as people save one."""

import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator

_LONGEST_LINE = 1_000_000
_GZIP_MAGIC = b"\x1f\x8b"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # Bytes that are not UTF-8 arrive as surrogates.


def read_lines(file: io.BufferedReader) -> Iterator[str]:
    """Stream the lines of a UTF-8 file, gzipped or not, with their ends as they were written.

    `file` is `open(path, "rb")` or `sys.stdin.buffer`, and is closed at the end. Byte-order marks
    are dropped. Bytes that are not text, or a line of over a million characters, raise a
    `ValueError` that names the file and the line.
    """
    unzipped = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
    with file, io.TextIOWrapper(unzipped, "utf-8", "surrogateescape", newline="") as text:
        for number in itertools.count(1):
            try:
                line = text.readline(_LONGEST_LINE + 1)
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise fault(file.name, number, f"expected a whole gzip file: {error}") from None
            if not line:
                return
            if _NOT_TEXT.search(line):
                raise fault(file.name, number, "expected UTF-8 text, got other bytes")
            if len(line) > _LONGEST_LINE:
                raise fault(file.name, number, f"expected at most {_LONGEST_LINE:,} characters")
            yield line.removeprefix("\ufeff")  # On any line, since `cat` joins files.


def fault(name: str, line: int, message: str) -> ValueError:
    return ValueError(f"{name}, line {line}: {message}")

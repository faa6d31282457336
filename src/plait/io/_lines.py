"""The lines of a text file, as people save one."""

import io
import re
from collections.abc import Iterator

from plait.io._compression import DamagedError, decompressed

_LONGEST_LINE = 1_000_000
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # Bytes that are not UTF-8 arrive as surrogates.


def read_lines(file: io.BufferedReader) -> Iterator[str]:
    """Stream the lines of a UTF-8 file, with their ends as they were written.

    `file` is `open(path, "rb")` or `sys.stdin.buffer`, and is closed at the end. It may be
    compressed with gzip, bzip2 or xz. Byte-order marks are dropped. Bytes that are not text, or a
    line of over a million characters, raise a `ValueError` that names the file and the line.
    """
    number = 1
    try:
        with (
            file,
            decompressed(file) as contents,
            io.TextIOWrapper(contents, "utf-8", "surrogateescape", newline="") as text,
        ):
            while line := text.readline(_LONGEST_LINE + 1):
                if _NOT_TEXT.search(line):
                    complaint = "expected UTF-8 text, got other bytes; save it again as UTF-8"
                    raise fault(file.name, number, complaint)
                if len(line) > _LONGEST_LINE:
                    raise fault(file.name, number, f"expected at most {_LONGEST_LINE:,} characters")
                yield line.removeprefix("\ufeff")  # On any line, since `cat` joins files.
                number += 1
    except DamagedError as error:
        raise fault(file.name, number, str(error)) from None


def fault(name: str, line: int, message: str) -> ValueError:
    return ValueError(f"{name}, line {line}: {message}")

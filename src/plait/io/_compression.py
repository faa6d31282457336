"""Reading a file that may be compressed with gzip, bzip2 or xz, whatever its name."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

# "BZh" alone could begin a word, so bzip2's pattern goes on to the mark of its first block or end.
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
)


class DamagedError(ValueError):
    """A compressed file is cut short or corrupt."""


@contextmanager
def decompressed(file: io.BufferedReader) -> Iterator[io.BufferedReader]:
    """The file's contents, which raise `DamagedError` if they cannot be read. `file` stays open."""
    if not (magic := _MAGIC.match(file.peek(10))):
        yield file
        return
    stream, error_type = _open(magic.lastgroup, file)
    try:
        # This is not closed here: the caller may still hold a text wrapper around it.
        yield io.BufferedReader(stream)
    except (EOFError, OSError, error_type) as error:
        if getattr(error, "errno", None):  # The disk is at fault, and not the contents.
            raise
        raise DamagedError(f"expected a whole {magic.lastgroup} file: {error}") from None


def _open(kind: str | None, file: io.BufferedReader) -> tuple[io.BufferedIOBase, type[Exception]]:
    """A decompressor and its error. Python can be built without bz2 and lzma, so they load late."""
    if kind == "bzip2":
        import bz2

        return bz2.BZ2File(file), OSError
    if kind == "xz":
        import lzma

        return lzma.LZMAFile(file), lzma.LZMAError
    return gzip.GzipFile(fileobj=file), zlib.error

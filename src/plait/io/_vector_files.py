"""Files of word vectors: lines of a word and its numbers, or word2vec's binary form."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import IO, cast

import numpy as np

from plait._base import Array, describe, whole_number
from plait.io._compression import decompressed
from plait.io._text_vectors import HEADER, Entry, count_numbers, text_entries

_BINARY_SUFFIXES = (".bin", ".bin.gz", ".bin.bz2", ".bin.xz")
_LONGEST_BINARY_WORD = 10_000
_WIDEST = 100_000
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive; unpack it, or pass zipfile.ZipFile(path).open(name)",
    b"\xba\x16\x4f\x2f": "a fastText model; read the .vec file that goes with it",
}


def read_vectors(
    file: str | os.PathLike[str] | IO[bytes],
    words: Iterable[str] | None = None,
    *,
    limit: int | None = None,
    width: int | None = None,
    binary: bool | None = None,
    encoding: str = "utf-8-sig",
    errors: str = "strict",
) -> dict[str, Array]:
    """Each word's float32 vector, in order, from a GloVe, word2vec or fastText (`.vec`) file.

    The file may be compressed with gzip, bzip2 or xz. In a text file, a word may be a phrase or be
    blank. A word that comes twice keeps its first vector. A malformed line, or one of more than a
    million characters, raises `ValueError` with its number.

    A phrase that ends in a number could also be a vector with one number too many. Without `width`,
    such a line is refused, unless the file has a header and the number does not look like the
    vector's. fastText's `.bin` models are not read, so use their `.vec` files.

    Args:
        file: A path, or a file that is open for reading bytes, such as a member of a zip archive.
        words: Keep only these, which saves most of the time and the memory. The other words'
            numbers are not checked.
        limit: Look at only this many vectors, from the top, where the commonest words usually are.
        width: How many numbers end each line. All that comes before them is then the word, even
            "pi 3.1416". By default, the header or the first line gives the width.
        binary: Whether it is in word2vec's binary form. By default, whether its name ends in
            `.bin`, `.bin.gz`, `.bin.bz2` or `.bin.xz`.
        encoding, errors: As for `open`.
    """
    wanted = None if words is None else _word_set(words)
    if limit is not None:
        limit = whole_number("read_vectors", "a limit", limit, least=1)
    if width is not None:
        width = whole_number("read_vectors", "a width", width, least=1)
    with _opened(file) as raw, np.errstate(over="ignore"):
        name = str(getattr(raw, "name", "the file"))
        if binary is None:
            binary = name.lower().endswith(_BINARY_SUFFIXES)
        try:
            with decompressed(raw) as stream:
                if kind := _OTHER_KINDS.get(stream.peek(4)[:4]):
                    raise ValueError(f"expected word vectors, got {kind}")
                if binary:
                    entries = _binary_entries(stream, wanted, width, encoding, errors)
                    return _collect(*entries, limit)
                text = io.TextIOWrapper(stream, encoding, errors, newline="")
                try:
                    return _collect(*text_entries(text, wanted, width, limit), limit)
                finally:
                    text.detach()  # Otherwise it would close a file that is the caller's.
        except UnicodeDecodeError as error:
            near = error.object[error.start : error.end + 20]  # Its position is within a buffer.
            fixes = 'encoding= or errors="replace"' + ("" if binary else ", or binary=True")
            problem = f"expected {error.encoding} text, got the bytes {near!r}; pass {fixes}"
        except ValueError as error:
            problem = str(error)
    raise ValueError(f"[read_vectors] {name}: {problem}")


@contextlib.contextmanager
def _opened(file: object) -> Iterator[io.BufferedReader]:
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            yield opened
    elif hasattr(file, "readinto"):  # Temporary files have it, though they are of no common class.
        buffered: io.BufferedReader = io.BufferedReader(cast(io.RawIOBase, file))
        try:
            yield buffered
        finally:
            buffered.detach()
    else:
        raise TypeError(f"[read_vectors] expected a path or a binary file, got {describe(file)}")


def _word_set(words: Iterable[str]) -> set[str]:
    if isinstance(words, str) or not isinstance(words, Iterable):
        raise TypeError(f"[read_vectors] expected a list of words, got {describe(words)}")
    wanted = set(words)
    for word in wanted:
        if not isinstance(word, str):
            raise TypeError(f"[read_vectors] expected words, got {describe(word)}")
    return wanted


def _collect(promised: int | None, entries: Iterator[Entry], limit: int | None) -> dict[str, Array]:
    vectors: dict[str, Array] = {}
    count = 0
    for entry in itertools.islice(entries, limit):
        count += 1
        if entry is not None:
            vectors.setdefault(*entry)
    if promised not in (None, count) and count != limit:
        raise ValueError(
            f"expected the {promised} vectors that the header promises, got {count}; "
            f"if the file was cut or joined on purpose, pass limit={count}"
        )
    return vectors


def _binary_entries(
    file: io.BufferedReader, wanted: set[str] | None, width: int | None, encoding: str, errors: str
) -> tuple[int, Iterator[Entry]]:
    """After a header, each entry is a word, a space, little-endian floats and perhaps a newline."""
    first = file.readline(100)
    header = HEADER.fullmatch(first.decode("latin-1"))
    if not header or not 0 < int(header[2]) <= _WIDEST:
        raise ValueError(
            f"expected word2vec's header of a count and a width of up to {_WIDEST:,}, "
            f"got {first[:40]!r}; for a text file, pass binary=False, and for a fastText model, "
            "read its .vec file"
        )
    size = 4 * int(header[2])
    if width not in (None, int(header[2])):
        raise ValueError(f"expected a width of {width}, got {header[2]} in the header")
    # A line of text can be exactly as long as the floats, and would then be read as them.
    line = file.peek(1).partition(b"\n")[0].decode("latin-1").rstrip("\r")
    if count_numbers(line) >= min(int(header[2]), 8):
        raise ValueError("expected binary vectors, got text; pass binary=False")

    def entries() -> Iterator[Entry]:
        for number in itertools.count(1):
            spelling = _through_space(file).removeprefix(b"\n")
            if not spelling.strip(b"\n"):
                return
            if not spelling.endswith(b" ") or len(data := file.read(size)) < size:
                raise ValueError(
                    f"vector {number}: expected a word of up to {_LONGEST_BINARY_WORD:,} bytes "
                    f"and {size} bytes of numbers; the file is cut short or damaged"
                )
            if b"\n" in spelling or b"\0" in spelling:
                raise ValueError(
                    f"vector {number}: expected a word, got the bytes {spelling[:40]!r}; "
                    "the header's width is wrong, or an earlier word has a space, which the "
                    "binary form cannot hold"
                )
            word = spelling[:-1].decode(encoding, errors)
            if wanted is not None and word not in wanted:
                yield None
                continue
            vector = np.frombuffer(data, "<f4").astype(np.float32)
            if np.count_nonzero(np.isfinite(vector)) < len(vector):  # `all` is slower.
                raise ValueError(f"vector {number}: expected finite numbers for {word[:60]!r}")
            yield word, vector

    return int(header[1]), entries()


def _through_space(file: io.BufferedReader) -> bytes:
    """Up to and including the next space, unless the file or the limit comes first."""
    found = b""
    while not found.endswith(b" ") and len(found) <= _LONGEST_BINARY_WORD:
        if not (ahead := file.peek(1)):
            break
        found += file.read(ahead.find(b" ") + 1 or len(ahead))
    return found

"""Files of word vectors: lines of a word and its numbers, or word2vec's binary form."""

import contextlib
import gzip
import io
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, cast

import numpy as np

from plait._base import Array, describe, whole_number

_LONGEST_LINE = 1_000_000
_LONGEST_BINARY_WORD = 10_000
_WIDEST = 100_000
_HEADER = re.compile(r"[ \t]*(\d{1,18})[ \t]+(\d{1,18})\s*")
# Not any white space: real vocabularies have words made of no-break spaces and the like.
_FIELD = re.compile(r"[^ \t\n]+")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive; unpack it, or pass zipfile.ZipFile(path).open(name)",
    b"\xba\x16\x4f\x2f": "a fastText model; read the .vec file that goes with it",
}

# A word and its vector, or None for one that was passed over.
_Entry = tuple[str, Array] | None


def read_vectors(
    file: str | os.PathLike[str] | IO[bytes],
    words: Iterable[str] | None = None,
    *,
    limit: int | None = None,
    binary: bool | None = None,
    encoding: str = "utf-8-sig",
    errors: str = "strict",
) -> dict[str, Array]:
    """Each word's float32 vector, in order, from a GloVe, word2vec or fastText (`.vec`) file.

    The file may be gzipped. A word that it has twice keeps its first vector. A malformed line, or
    one of more than a million characters, raises `ValueError` with its number.

    Args:
        file: A path, or a file that is open for reading bytes, such as a member of a zip archive.
        words: Keep only these, which saves most of the time and the memory. The other words'
            numbers are not checked.
        limit: Look at only this many vectors, from the top, where the commonest words usually are.
        binary: Whether it is in word2vec's binary form. By default, whether its name ends in
            `.bin` or `.bin.gz`.
        encoding, errors: As for `open`.
    """
    wanted = None if words is None else _word_set(words)
    if limit is not None:
        limit = whole_number("read_vectors", "a limit", limit, least=1)
    with _opened(file) as raw, np.errstate(over="ignore"):
        name = str(getattr(raw, "name", "the file"))
        if binary is None:
            binary = name.lower().endswith((".bin", ".bin.gz"))
        try:
            stream = _unpacked(raw)
            if binary:
                return _collect(*_binary_entries(stream, wanted, encoding, errors), limit)
            text = io.TextIOWrapper(stream, encoding, errors)
            try:
                return _collect(*_text_entries(_lines(text), wanted), limit)
            finally:
                text.detach()  # Or it would close a file that is the caller's.
        except UnicodeDecodeError as error:
            near = error.object[error.start : error.end + 20]  # Its position is within a buffer.
            fixes = 'encoding= or errors="replace"' + ("" if binary else ", or binary=True")
            problem = f"expected {error.encoding} text, got the bytes {near!r}; pass {fixes}"
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            problem = f"expected a whole compressed file: {error}"
        except ValueError as error:
            problem = str(error)
    raise ValueError(f"[read_vectors] {name}: {problem}")


@contextlib.contextmanager
def _opened(file: object) -> Iterator[io.BufferedReader]:
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            yield opened
    elif isinstance(file, io.BufferedIOBase | io.RawIOBase):
        buffered: io.BufferedReader = io.BufferedReader(cast(io.RawIOBase, file))
        try:
            yield buffered
        finally:
            buffered.detach()
    else:
        raise TypeError(f"[read_vectors] expected a path or a binary file, got {describe(file)}")


def _unpacked(file: io.BufferedReader) -> io.BufferedReader:
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = io.BufferedReader(gzip.GzipFile(fileobj=file))
    if kind := _OTHER_KINDS.get(file.peek(4)[:4]):
        raise ValueError(f"expected word vectors, got {kind}")
    return file


def _word_set(words: Iterable[str]) -> set[str]:
    if isinstance(words, str) or not isinstance(words, Iterable):
        raise TypeError(f"[read_vectors] expected a list of words, got {describe(words)}")
    wanted = set(words)
    for word in wanted:
        if not isinstance(word, str):
            raise TypeError(f"[read_vectors] expected words, got {describe(word)}")
    return wanted


def _collect(
    promised: int | None, entries: Iterator[_Entry], limit: int | None
) -> dict[str, Array]:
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
    file: io.BufferedReader, wanted: set[str] | None, encoding: str, errors: str
) -> tuple[int, Iterator[_Entry]]:
    """After a header, each is a word, a space, little-endian floats, and perhaps a newline."""
    first = file.readline(100)
    header = _HEADER.fullmatch(first.decode("latin-1"))
    if not header or not 0 < int(header[2]) <= _WIDEST:
        raise ValueError(
            f"expected word2vec's header of a count and a width of up to {_WIDEST:,}, "
            f"got {first[:40]!r}; for a text file, pass binary=False, and for a fastText model, "
            "read its .vec file"
        )
    size = 4 * int(header[2])
    if _is_text(file.peek(1).partition(b"\n")[0], int(header[2])):
        raise ValueError("expected binary vectors, got text; pass binary=False")

    def entries() -> Iterator[_Entry]:
        for number in itertools.count(1):
            spelling = _through_space(file).lstrip(b"\n")
            if not spelling:
                return
            if not spelling.endswith(b" ") or len(data := file.read(size)) < size:
                raise ValueError(
                    f"vector {number}: expected a word of up to {_LONGEST_BINARY_WORD:,} bytes "
                    f"and {size} bytes of numbers; the file is cut short or damaged"
                )
            word = spelling[:-1].decode(encoding, errors)
            if wanted is not None and word not in wanted:
                yield None
                continue
            vector = np.frombuffer(data, "<f4").astype(np.float32)
            if not np.isfinite(vector).all():
                raise ValueError(f"vector {number}: expected finite numbers for {word[:60]!r}")
            yield word, vector

    return int(header[1]), entries()


def _is_text(line: bytes, width: int) -> bool:
    """Text can have just the length of the floats, and would then pass for them."""
    return _count_numbers(_fields(line.decode("latin-1").rstrip("\r"))) >= min(width, 8)


def _through_space(file: io.BufferedReader) -> bytes:
    """Up to and including the next space, unless the file or the limit comes first."""
    found = b""
    while not found.endswith(b" ") and len(found) <= _LONGEST_BINARY_WORD:
        if not (ahead := file.peek(1)):
            break
        found += file.read(ahead.find(b" ") + 1 or len(ahead))
    return found


def _lines(text: io.TextIOBase) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE + 1), ""), start=1):
        if len(line) > _LONGEST_LINE:
            raise ValueError(f"line {number}: expected at most {_LONGEST_LINE:,} characters")
        if _FIELD.search(line):
            yield number, line


def _text_entries(
    lines: Iterator[tuple[int, str]], wanted: set[str] | None
) -> tuple[int | None, Iterator[_Entry]]:
    number, first = next(lines, (0, ""))
    if not first:
        raise ValueError("expected vectors, got an empty file")
    if header := _HEADER.fullmatch(first):
        promised, width = int(header[1]), int(header[2])
    else:
        promised, width = None, _count_numbers(_fields(first))
        lines = itertools.chain([(number, first)], lines)
    if not width:
        raise ValueError(
            f"line {number}: expected a word and its numbers with spaces between, or a header "
            f"of a count and a width, got {first[:60].strip()!r}"
        )
    starts = None if wanted is None else {_first_field(word) for word in wanted}

    def entries() -> Iterator[_Entry]:
        for index, (number, line) in enumerate(lines):
            # The first is always parsed, so that a file of another kind cannot pass for one
            # without the words.
            if starts is None or index == 0 or _first_field(line) in starts:
                word, vector = _parse(number, line, width)
                yield (word, vector) if wanted is None or word in wanted else None
            else:
                yield None

    return promised, entries()


def _parse(number: int, line: str, width: int) -> tuple[str, Array]:
    fields = _fields(line)
    word = fields[:-width]
    # A word may have spaces in it, but then a number there is more likely one too many.
    if not word or any(map(_NUMBER.fullmatch, word[1:])):
        raise ValueError(
            f"line {number}: expected a word and {width} numbers, "
            f"got {len(fields) - 1} fields after {fields[0][:60]!r}"
        )
    try:
        vector = np.array(fields[-width:], np.float32)
    except ValueError as error:
        raise ValueError(f"line {number}: expected {width} numbers: {str(error)[:100]}") from None
    if not (finite := np.isfinite(vector)).all():
        bad = fields[-width:][finite.argmin()]
        raise ValueError(f"line {number}: expected finite float32 numbers, got {bad[:60]}")
    return " ".join(word), vector


def _fields(line: str) -> list[str]:
    """As `_FIELD.findall`, and quicker."""
    return list(filter(None, line.rstrip("\n").replace("\t", " ").split(" ")))


def _first_field(line: str) -> str:
    return found[0] if (found := _FIELD.search(line)) else ""


def _count_numbers(fields: list[str]) -> int:
    """At the end, and after the first field, which is a word whatever it looks like."""
    return len(list(itertools.takewhile(_NUMBER.fullmatch, reversed(fields[1:]))))

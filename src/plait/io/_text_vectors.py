"""Word vectors as text: an optional header of count and width, then a word and numbers a line.

A word may contain spaces and digits, so only the width says where it ends. One width holds for the
whole file, and a line that could be a vector of another width is an error.
"""

import io
import itertools
import re
from collections.abc import Iterator

import numpy as np

from plait._base import Array

HEADER = re.compile(r"[ \t]*(\d{1,18})[ \t]+(\d{1,18})\s*")
_LONGEST_LINE = 1_000_000
_LINES_ALWAYS_CHECKED = 10
# Only spaces and tabs separate: real vocabularies have words made of no-break spaces and the like.
_FIELD = re.compile(r"[^ \t\n]+")
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE | re.ASCII)
# The ways in which names have numbers in them, as in "apollo 11" and "web 2.0".
_NUMBERS_IN_NAMES = [re.compile(r"\d+\.?"), re.compile(r"[1-9]\d*\.\d\d?")]

# A word and its vector, or None for a word that was not asked for.
Entry = tuple[str, Array] | None


def text_entries(
    text: io.TextIOBase, wanted: set[str] | None, width: int | None, limit: int | None
) -> tuple[int | None, Iterator[Entry]]:
    """The count of vectors that a header promises, or None, and an entry for each line."""
    lines = _lines(text)
    if not (first := list(itertools.islice(lines, _LINES_ALWAYS_CHECKED))):
        raise ValueError("expected vectors, got an empty file")
    promised, is_given = None, width is not None
    if header := HEADER.fullmatch(first[0][1]):
        if width not in (None, int(header[2])):
            raise ValueError(f"expected a width of {width}, got {header[2]} in the header")
        promised, width, source = int(header[1]), int(header[2]), first.pop(0)
    else:
        # A line that starts with a space may have a blank word, which would miscount its numbers.
        source = next((one for one in first if one[1][0] not in " \t"), first[0])
        width = width or count_numbers(source[1])
    if not width:
        raise ValueError(
            f"line {source[0]}: expected a word and its numbers with spaces between, or a header "
            f"of a count and a width, got {source[1][:60].strip()!r}"
        )
    is_indented = len(first) > 1 and all(line[0] in " \t" for _, line in first)
    starts = None if wanted is None else {_first_field(word) for word in wanted}

    def entry(number: int, line: str) -> Entry:
        try:
            word, values = _split(line, width)
            word = word.lstrip(" \t") or word if is_indented else word
            if not is_given and _may_have_more_numbers(word, values, has_header=bool(header)):
                raise ValueError(
                    f"expected a word and {width} numbers, as line {source[0]} shows, got more "
                    f"numbers; if {word[:60]!r} is a phrase, pass width={width}"
                )
            vector = _vector(values)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        return (word, vector) if wanted is None or word in wanted else None

    def may_be_wanted(line: str) -> bool:
        return starts is None or _first_field(line) in starts or ("" in starts and line[0] in " \t")

    # The first lines are parsed whatever their words, so that a wrong width cannot go unnoticed. A
    # limit of 1 still needs a second line to compare with.
    checked = [entry(*one) for one in first[: limit and max(limit, 2)]]
    rest = (entry(number, line) if may_be_wanted(line) else None for number, line in lines)
    return promised, itertools.chain(checked, rest)


def count_numbers(line: str) -> int:
    """The numbers that end a line. Its first field is a word, whatever it looks like."""
    return len(list(itertools.takewhile(_NUMBER.fullmatch, reversed(_fields(line)[1:]))))


def _lines(text: io.TextIOBase) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. `text` must keep their ends as written.

    A carriage return alone ends a line only after its numbers, since it may be a part of a word.
    """
    number, line, returns_end_lines = 1, "", False
    while piece := text.readline(_LONGEST_LINE + 1):
        if len(line := line + piece) > _LONGEST_LINE:
            raise ValueError(f"line {number}: expected at most {_LONGEST_LINE:,} characters")
        if line[-1] == "\r" and not returns_end_lines and not count_numbers(line[-100:-1]):
            continue
        if _FIELD.search(bare := line.rstrip("\r\n")):
            yield number, bare
        number, line, returns_end_lines = number + 1, "", line[-1] == "\r"
    if line.strip():
        yield number, line.rstrip("\r")


def _split(line: str, width: int) -> tuple[str, list[str]]:
    """A line's word, and its last `width` fields."""
    fields = _fields(line)
    if len(fields) > width:
        return _word(line, fields, len(fields) - width), fields[-width:]
    if len(fields) == width and line[0] in " \t" and _NUMBER.fullmatch(fields[0]):
        return line[: line.index(fields[0]) - 1], fields  # The word is empty, or is white space.
    raise ValueError(
        f"expected a word and {width} numbers, got {len(fields) - 1} fields after "
        f"{fields[0][:60]!r}; if earlier words end in a number, pass width="
    )


def _word(line: str, fields: list[str], count: int) -> str:
    """The first `count` fields as they were written, with any white space before and between."""
    end = 0
    for field in fields[:count]:
        end = line.index(field, end) + len(field)
    return line[:end]


def _may_have_more_numbers(word: str, values: list[str], has_header: bool) -> bool:
    """Whether a number in a phrase could belong to a vector, as one in "cat 0.25" could."""
    parts = _fields(word)[1:]
    for position, part in enumerate(parts, start=1):
        if part.isalpha() or not _NUMBER.fullmatch(part):  # "nan" is a word too.
            continue
        if position == len(parts) and not has_header:
            return True
        style = next((style for style in _NUMBERS_IN_NAMES if style.fullmatch(part)), None)
        if style is None or all(map(style.fullmatch, values)):
            return True
    return False


def _vector(values: list[str]) -> Array:
    try:
        vector = np.array(values, np.float32)
    except ValueError as error:
        raise ValueError(f"expected {len(values)} numbers: {str(error)[:100]}") from None
    if not (finite := np.isfinite(vector)).all():
        raise ValueError(f"expected finite float32 numbers, got {values[finite.argmin()][:60]}")
    return vector


def _fields(line: str) -> list[str]:
    """The same as `_FIELD.findall`, and quicker."""
    return list(filter(None, line.replace("\t", " ").split(" ")))


def _first_field(line: str) -> str:
    return found[0] if (found := _FIELD.search(line)) else ""

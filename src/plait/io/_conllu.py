"""CoNLL-U, the format of Universal Dependencies: https://universaldependencies.org/format.html.

CoNLL-U Plus (https://universaldependencies.org/ext-format.html) is the same with other columns,
which a first line names.
"""

import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from plait.io._lines import fault, read_lines

_LONGEST = 5_000_000  # Characters in a sentence.
_NOT_A_WORD = re.compile("[0-9]+[-.][0-9]+")  # The ID of a multiword token or an empty node.
_NAMED_COMMENT = re.compile(r"# *\w[\w.:\[\] -]*=")  # Such as "# text = ...".
_DECLARATION = re.compile(r"#\s*global\.columns\s*=(.*)", re.IGNORECASE)


class Word(NamedTuple):
    """A word of CoNLL-U: the number of its line in the file, and its ten columns as written.

    A column that a CoNLL-U Plus file lacks is "_", except that a missing ID is the word's position.
    """

    line: int
    id: str
    form: str
    lemma: str
    upos: str
    xpos: str
    feats: str
    head: str
    deprel: str
    deps: str
    misc: str


_STANDARD_COLUMNS = [field.upper() for field in Word._fields[1:]]


class Sentence(NamedTuple):
    """A sentence of CoNLL-U.

    Attributes:
        words: Its words, without multiword tokens and empty nodes.
        lines: All of its lines as written, down to the blank one, by their numbers in the file.
    """

    words: list[Word]
    lines: dict[int, str]


def read_conllu(path: str | os.PathLike[str]) -> Iterator[Sentence]:
    """Stream the sentences of a CoNLL-U file, which may be compressed with gzip, bzip2 or xz.

    A CoNLL-U Plus file is read by the columns that it declares.

    A malformed line raises a `ValueError` that names the file and the line. So does a sentence of
    over five million characters, its comments and all its columns included.
    """
    name = os.fspath(path)
    with open(name, "rb") as file:
        yield from (sentence for sentence in parse_conllu(read_lines(file), name) if sentence.words)


def parse_conllu(lines: Iterable[str], name: str) -> Iterator[Sentence]:
    """As `read_conllu`, from the lines of a file that errors call `name`.

    No line is lost: spare blank lines, and comments that stand alone, make sentences of no words.
    """
    sentence, size, columns = Sentence([], {}), 0, _STANDARD_COLUMNS
    for number, line in enumerate(lines, start=1):
        sentence.lines[number] = line
        size += len(line)
        if size > _LONGEST:
            raise fault(name, number, f"expected a sentence of at most {_LONGEST:,} characters")
        if not line.strip():
            yield sentence
            sentence, size = Sentence([], {}), 0
            continue
        try:
            if not _is_comment(line, columns):
                if word := _word(number, line, columns, position=len(sentence.words) + 1):
                    sentence.words.append(word)
            elif _DECLARATION.match(line):
                if sentence.words:
                    raise ValueError("expected a blank line before global.columns")
                columns = conllu_columns([line])
        except ValueError as error:
            raise fault(name, number, str(error)) from None
    if sentence.lines:
        yield sentence


def conllu_columns(lines: Iterable[str], before: Sequence[str] | None = None) -> list[str]:
    """The names of a sentence's columns, in capitals, for reading or changing its `lines`.

    Args:
        lines: The sentence's lines, of which one may be CoNLL-U Plus's `# global.columns = ...`.
        before: The previous sentence's columns, which hold if no line declares others. By default,
            the ten of CoNLL-U.
    """
    columns = list(before or _STANDARD_COLUMNS)
    for declaration in filter(None, map(_DECLARATION.match, lines)):
        columns = declaration[1].upper().split()
        if "FORM" not in columns or len(set(columns)) < len(columns):
            raise ValueError(
                "expected global.columns to name distinct columns, with FORM among them, "
                f"got {declaration[1].strip()[:200]!r}"
            )
    return columns


def _is_comment(line: str, columns: list[str]) -> bool:
    """Where the first column is not ID, a word's line may begin with "#" as well."""
    if not line.startswith("#"):
        return False
    if columns[0] == "ID" or _DECLARATION.match(line) or _NAMED_COMMENT.match(line):
        return True
    cells = line.rstrip().split("\t")
    if len(cells) != len(columns) or (len(cells) == 1 and " " in cells[0]):
        return True
    if cells[0].startswith("# "):
        raise ValueError(
            f"expected a comment or a word, got {reprlib.repr(line.rstrip())}, which may be "
            "either; take the tabs out of a comment, or make ID the first column"
        )
    return False


def _word(number: int, line: str, columns: list[str], position: int) -> Word | None:
    """The word on a line, or None if the line is a multiword token or an empty node."""
    cells = line.rstrip().split("\t")
    if len(cells) != len(columns):
        has_spaces = line[0].isdigit() and len(line.split()) >= len(columns) > len(cells)
        advice = "; it seems to have spaces in place of tabs" if has_spaces else ""
        raise ValueError(f"expected {len(columns)} columns between tabs, got {len(cells)}{advice}")
    if columns is not _STANDARD_COLUMNS:
        by_name = {"ID": str(position)} | dict(zip(columns, cells, strict=True))
        cells = [by_name.get(column, "_") for column in _STANDARD_COLUMNS]
    word = Word(number, *cells)
    if word.id != str(position):
        if _NOT_A_WORD.fullmatch(word.id):
            return None
        raise ValueError(
            f"expected word {position} or a blank line, got the ID {reprlib.repr(word.id)}"
        )
    if not word.form:
        raise ValueError("expected a word in the FORM column, got nothing")
    return word

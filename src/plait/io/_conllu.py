"""CoNLL-U, the format of Universal Dependencies: https://universaldependencies.org/format.html."""

import os
import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from plait.io._lines import fault, read_lines

_LONGEST = 5_000_000  # Characters in a sentence.
_NOT_A_WORD = re.compile("[0-9]+[-.][0-9]+")  # The ID of a multiword token or an empty node.


class Word(NamedTuple):
    """A word of CoNLL-U: the number of its line in the file, and its ten columns as written."""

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


class Sentence(NamedTuple):
    """A sentence of CoNLL-U.

    Attributes:
        words: Its words, without multiword tokens and empty nodes.
        lines: All of its lines as written, down to the blank one, by their numbers in the file.
    """

    words: list[Word]
    lines: dict[int, str]


def read_conllu(path: str | os.PathLike[str]) -> Iterator[Sentence]:
    """Stream the sentences of a CoNLL-U file, gzipped or not.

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
    sentence, size = Sentence([], {}), 0
    for number, line in enumerate(lines, start=1):
        sentence.lines[number] = line
        size += len(line)
        if size > _LONGEST:
            raise fault(name, number, f"expected a sentence of at most {_LONGEST:,} characters")
        if not line.strip():
            yield sentence
            sentence, size = Sentence([], {}), 0
        elif not line.startswith("#"):
            columns = line.rstrip().split("\t")
            if complaint := _complaint(columns, position=len(sentence.words) + 1):
                raise fault(name, number, complaint)
            if columns[0].isdigit():
                sentence.words.append(Word(number, *columns))
    if sentence.lines:
        yield sentence


def _complaint(columns: list[str], position: int) -> str | None:
    if len(columns) != 10:
        return f"expected 10 columns between tabs, got {len(columns)}"
    word_id, form = columns[:2]
    if word_id != str(position):
        if _NOT_A_WORD.fullmatch(word_id):
            return None
        return f"expected word {position} or a blank line, got the ID {reprlib.repr(word_id)}"
    if not form:
        return "expected a word in the second column, got nothing"
    return None

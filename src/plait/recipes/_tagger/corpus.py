"""Tagged sentences, and batches of them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from plait.io import conllu_columns, parse_conllu, read_lines

_RANGE = re.compile("([0-9]{1,9})-([0-9]{1,9})")
_LONGEST_WORD = 10_000
_LONGEST_SENTENCE = 10_000
_HELD_OUT_SHARE = 20  # One sentence in this many is held out.
_MOST_HELD_OUT = 500  # No more sentences than this are held out.


class MultiwordToken(NamedTuple):
    """One token of the text, such as French "du", that stands for `words[start:stop]`."""

    form: str
    start: int
    stop: int


class Example(NamedTuple):
    words: list[str]
    tags: list[str | None]  # None for a word that the treebank leaves untagged.
    multiword_tokens: Sequence[MultiwordToken] = ()


def read_examples(path: Path) -> Iterator[Example]:
    """The sentences of a CoNLL-U file, which must have at least one tagged word."""
    columns, has_words, has_tags = None, False, False
    with open(path, "rb") as file:
        for words, lines in parse_conllu(read_lines(file), str(path)):
            columns = conllu_columns(lines.values(), columns)
            for word in words:
                check_limits(word.form, int(word.id), f"{path}, line {word.line}")
            tags = [None if (tag := word.upos.strip()) in ("", "_") else tag for word in words]
            has_words, has_tags = has_words or bool(words), has_tags or any(tags)
            if words:
                tokens = list(_multiword_tokens(lines, columns, len(words)))
                yield Example([word.form for word in words], tags, tokens)
    if not has_words:
        raise ValueError(f"{path}: expected sentences, got none")
    if not has_tags:
        raise ValueError(f"{path}: expected tags in the UPOS column, got none")


def _multiword_tokens(
    lines: dict[int, str], columns: list[str], length: int
) -> Iterator[MultiwordToken]:
    for line in lines.values():
        cells = dict(zip(columns, line.rstrip().split("\t"), strict=False))
        if span := _RANGE.fullmatch(cells.get("ID", "")):
            start, stop = int(span[1]) - 1, int(span[2])
            # A range that is wrong spoils no tag, so it is passed over and not refused.
            if cells.get("FORM") and 0 <= start < stop - 1 < length:
                yield MultiwordToken(cells["FORM"], start, stop)


def check_limits(word: str, position: int, where: str) -> None:
    """Refuse a word that is too long, or that comes too late in its sentence."""
    if len(word) > _LONGEST_WORD:
        raise ValueError(
            f"{where}: expected a word of at most {_LONGEST_WORD:,} characters, got {len(word):,}"
        )
    if position > _LONGEST_SENTENCE:
        raise ValueError(f"{where}: expected a sentence of at most {_LONGEST_SENTENCE:,} words")


def hold_out(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Split into training and validation sentences. The split is the same for every seed."""
    if len(examples) < 2:
        raise ValueError(
            "expected at least two sentences with tags, to hold one out, or else --dev"
        )
    count = min(max(len(examples) // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT)
    shuffled = Random(0).sample(examples, len(examples))
    return shuffled[count:], shuffled[:count]


def batches(examples: Iterable[Example], words: int) -> Iterator[list[Example]]:
    """Batches of whole sentences. Each ends once it has at least `words` words."""
    batch, size = [], 0
    for example in examples:
        batch.append(example)
        size += len(example.words)
        if size >= words:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def deal(batch: list[Example], count: int) -> list[list[Example]]:
    """Split a batch into `count` parts with similar numbers of words, to balance the workers."""
    shares: list[list[Example]] = [[] for _ in range(count)]
    for example in sorted(batch, key=lambda example: -len(example.words)):
        min(shares, key=count_words).append(example)
    return shares


def count_words(examples: Iterable[Example]) -> int:
    return sum(len(example.words) for example in examples)


def count_tags(examples: Iterable[Example]) -> int:
    return sum(len(example.tags) - example.tags.count(None) for example in examples)


def with_tags(examples: Iterable[Example]) -> list[Example]:
    """The sentences that have at least one tag to learn from."""
    return [example for example in examples if any(example.tags)]

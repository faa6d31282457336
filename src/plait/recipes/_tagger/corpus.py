"""Tagged sentences, and batches of them."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

from plait.io import Word, read_conllu

_LONGEST_WORD = 10_000
_LONGEST_SENTENCE = 10_000
_HELD_OUT_SHARE = 20  # One sentence in this many is held out.
_MOST_HELD_OUT = 500  # No more sentences than this are held out.


class Example(NamedTuple):
    words: list[str]
    tags: list[str]


def read_examples(path: Path) -> Iterator[Example]:
    """The sentences of a CoNLL-U file, which must have some, and a tag on every word."""
    words: list[Word] = []
    for words, _ in read_conllu(path):
        for word in words:
            check_limits(word.form, int(word.id), str(path), word.line)
            if word.upos.strip() in ("", "_"):
                raise ValueError(f"{path}, line {word.line}: expected a tag in column 4, got none")
        yield Example([word.form for word in words], [word.upos.strip() for word in words])
    if not words:
        raise ValueError(f"{path}: expected sentences, got none")


def check_limits(word: str, position: int, name: str, line: int) -> None:
    if len(word) > _LONGEST_WORD:
        raise ValueError(
            f"{name}, line {line}: expected a word of at most {_LONGEST_WORD:,} characters, "
            f"got {len(word):,}"
        )
    if position > _LONGEST_SENTENCE:
        raise ValueError(
            f"{name}, line {line}: expected a sentence of at most {_LONGEST_SENTENCE:,} words"
        )


def hold_out(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Split into training and validation sentences. The split is the same for every seed."""
    if len(examples) < 2:
        raise ValueError("expected at least two sentences, to hold one out, or else --dev")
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

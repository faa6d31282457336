"""The race's data, as lists of integer ids in a fixed order.

Each function takes a folder that holds these two public files:

- `sst/train.txt`: the 8,544 training trees of the Stanford Sentiment Treebank (Socher et al.,
  2013), one to a line, as in `(3 (2 It) (4 works))`.
- `wikiner/sample.txt`: 1,696 sentences of WikiNER (Nothman et al., 2013), one to a line, as in
  `Paris|I-LOC sleeps|O`.

Both come from the repository of the DyNet paper's benchmark, neulab/dynet-benchmark on GitHub, at
commit b23f01f. With `None` for the folder, random text of about the same size takes their place.
"""

import argparse
import itertools
import random
import re
import string
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

TREES, TAGGED = "sst/train.txt", "wikiner/sample.txt"
RARE = 5  # A word that occurs no more often than this is also given by its characters.
BOUNDARY, UNKNOWN = 0, 1  # The language model's first two ids.

Tree = tuple[Any, ...]  # (label, word) for a leaf, and (label, left, right) otherwise.
Token = tuple[int, list[int] | None, int]  # A word, its characters if it is rare, and its tag.


class Corpus(NamedTuple):
    examples: list[Any]
    words: int
    characters: int = 0
    tags: int = 0


def add_data_option(parser: argparse.ArgumentParser) -> None:
    def folder(given: str) -> Path:
        for name in (TREES, TAGGED):
            if not Path(given, name).is_file():
                raise argparse.ArgumentTypeError(f"expected {name} in {given}")
        return Path(given).resolve()

    parser.add_argument(
        "--data", type=folder, help=f"a folder with {TREES} and {TAGGED}; by default, random text"
    )


def describe(data: Path | None) -> str:
    return "the Stanford Sentiment Treebank and WikiNER" if data else "random text"


def trees(data: Path | None) -> Corpus:
    """Binary trees with a label at each node."""
    words = _numbering()
    examples = []
    for line in _lines(data / TREES) if data else _random_trees():
        stack: list[list[Any]] = [[]]
        for token in re.findall(r"[()]|[^() ]+", line):
            if token == "(":
                stack.append([])
            elif token == ")":
                node = stack.pop()
                stack[-1].append(tuple(node))
            else:
                stack[-1].append(words[token] if stack[-1] else int(token))
        examples.append(stack[0][0])
    return Corpus(_shuffled(examples), len(words))


def tagged(data: Path | None) -> Corpus:
    """Sentences of tokens."""
    lines = _lines(data / TAGGED) if data else _random_tagged()
    sentences = [[token.rsplit("|", 1) for token in line.split()] for line in lines]
    counts = Counter(word for sentence in sentences for word, _ in sentence)
    words, characters, tags = _numbering(), _numbering(), _numbering()

    def token(word: str, tag: str) -> Token:
        spelling = [characters[c] for c in f"^{word}$"] if counts[word] <= RARE else None
        return words[word], spelling, tags[tag]

    examples = [list(itertools.starmap(token, sentence)) for sentence in sentences]
    return Corpus(_shuffled(examples), len(words), len(characters), len(tags))


def text(data: Path | None, words: int = 10_000) -> Corpus:
    """The trees' sentences, with all but the commonest words replaced by `UNKNOWN`."""

    def leaves(tree: Tree) -> list[int]:
        return [tree[1]] if len(tree) == 2 else leaves(tree[1]) + leaves(tree[2])

    sentences = [leaves(tree) for tree in trees(data).examples]
    common = Counter(itertools.chain.from_iterable(sentences)).most_common(words - 2)
    ids = {word: number for number, (word, _) in enumerate(common, 2)}
    return Corpus([[ids.get(word, UNKNOWN) for word in sentence] for sentence in sentences], words)


def _lines(path: Path) -> list[str]:
    return [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _numbering() -> dict[str, int]:
    """A dict that gives each new key the next number."""
    return defaultdict(itertools.count().__next__)


def _shuffled(examples: list[Any]) -> list[Any]:
    random.Random(0).shuffle(examples)
    return examples


def _random_sentences(count: int, mean_length: float, vocabulary: int) -> list[list[str]]:
    """The words' frequencies follow Zipf's law."""
    draw = random.Random(0)
    words = [
        "".join(draw.choices(string.ascii_letters, k=draw.randint(3, 11)))
        for _ in range(vocabulary)
    ]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, vocabulary + 1)))
    lengths = [2 + round(draw.gammavariate(4, (mean_length - 2) / 4)) for _ in range(count)]
    return [draw.choices(words, cum_weights=weights, k=length) for length in lengths]


def _random_trees() -> list[str]:
    draw = random.Random(1)

    def bracketed(words: list[str]) -> str:
        if len(words) == 1:
            return f"({draw.randrange(5)} {words[0]})"
        # Half of the cuts take one word off the front, since English mostly branches rightward.
        cut = draw.choice([1, draw.randrange(1, len(words))])
        return f"({draw.randrange(5)} {bracketed(words[:cut])} {bracketed(words[cut:])})"

    return [bracketed(words) for words in _random_sentences(8544, 19, 26_000)]


def _random_tagged() -> list[str]:
    sentences = _random_sentences(1696, 23, 21_000)
    return [" ".join(f"{word}|{len(word)}" for word in words) for words in sentences]

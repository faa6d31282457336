"""What the tagger knows of a word: its letters, and clues such as its ending and its shape."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterable
from random import Random
from typing import Self

from plait.recipes._tagger.corpus import Example

_ENDS = 8  # Of a longer word, the network reads only this many letters at each end.
_FORGETTING = 1.2  # Training hides a clue that it saw n times with a chance of this / (this + n).


def normal(word: str) -> str:
    """An accented letter can be typed in two ways, which must be one to the tagger."""
    return unicodedata.normalize("NFC", word)


def letters(word: str) -> str:
    word = normal(word)
    return word if len(word) <= 2 * _ENDS else word[:_ENDS] + word[-_ENDS:]


def clues(word: str) -> list[str]:
    """Each is a kind, a colon and a value."""
    word = normal(word)
    lower = word.lower()
    parts = lower.split(" ")  # In Vietnamese, a long word is several syllables with spaces.
    runs = [kind for kind, _ in itertools.groupby(map(unicodedata.category, word))]
    found = [f"form:{word}", f"word:{lower}", f"first:{parts[0]}", f"last:{parts[-1]}"]
    found.append("shape:" + "".join(runs[:4]))  # "LuLl" for a capital and then small letters.
    if len(parts) == 1 and len(lower) > 4:
        found.append(f"ending:{lower[-3:]}")
    return found


class Vocabulary:
    """Numbers the tags, letters and clues of the training text."""

    def __init__(self, tags: list[str], alphabet: list[str], counts: dict[str, int]) -> None:
        self.tags, self.alphabet, self.counts = tags, alphabet, counts
        self._tag_rows = {tag: row for row, tag in enumerate(tags)}
        self._letter_rows = {letter: row for row, letter in enumerate(alphabet, start=1)}
        self._clue_rows = {clue: row for row, clue in enumerate(counts)}

    @classmethod
    def of(cls, examples: list[Example]) -> Self:
        words = Counter(word for example in examples for word in example.words)
        counts: Counter[str] = Counter()
        for word, count in words.items():
            counts.update(dict.fromkeys(clues(word), count))
        # The letters that are left out teach the network what to make of one that it has not seen.
        seen = Counter(letter for word in words for letter in letters(word))
        alphabet = sorted(letter for letter, count in seen.items() if count > 1)
        return cls(sorted({tag for example in examples for tag in example.tags}), alphabet, counts)

    def __contains__(self, word: object) -> bool:
        return f"word:{normal(str(word)).lower()}" in self.counts

    def tag_rows(self, tags: Iterable[str]) -> list[int]:
        return [self._tag_rows[tag] for tag in tags]

    def letter_rows(self, word: str) -> list[int]:
        return [self._letter_rows.get(letter, 0) for letter in letters(word)]

    def clue_rows(self, word: str, forgetting: Random | None = None) -> list[int]:
        """With `forgetting`, rare clues go missing at random, as they will for a new word."""
        # One draw serves all the clues, so that those which only this word taught go together.
        too_rare = _FORGETTING * (forgetting.paretovariate(1) - 1) if forgetting else 0
        known = (clue for clue in clues(word) if self.counts.get(clue, 0) > too_rare)
        return [self._clue_rows[clue] for clue in known]

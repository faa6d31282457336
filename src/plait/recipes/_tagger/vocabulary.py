"""What the tagger knows of a word: its letters, and features such as its suffix and its shape."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterable
from random import Random
from typing import Self

from plait.recipes._tagger.corpus import Example

_ENDS = 8  # Of a longer word, the network reads only this many letters at each end.
_FEATURE_DROPOUT = 1.2  # A feature seen n times is dropped with probability this / (this + n).


def normal(word: str) -> str:
    """The word in Unicode's normal form, since an accented letter can be encoded in two ways."""
    return unicodedata.normalize("NFC", word)


def letters(word: str) -> str:
    word = normal(word)
    return word if len(word) <= 2 * _ENDS else word[:_ENDS] + word[-_ENDS:]


def features(word: str) -> list[str]:
    """A word's features, each written as "kind:value"."""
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
    """Numbers the tags, letters and features of the training text."""

    def __init__(self, tags: list[str], alphabet: list[str], counts: dict[str, int]) -> None:
        self.tags, self.alphabet, self.counts = tags, alphabet, counts
        self._tag_rows = {tag: row for row, tag in enumerate(tags)}
        self._letter_rows = {letter: row for row, letter in enumerate(alphabet, start=1)}
        self._feature_rows = {feature: row for row, feature in enumerate(counts)}

    @classmethod
    def of(cls, examples: list[Example]) -> Self:
        words = Counter(word for example in examples for word in example.words)
        counts: Counter[str] = Counter()
        for word, count in words.items():
            counts.update(dict.fromkeys(features(word), count))
        # Rare letters are left out, so that the network learns to handle unknown ones.
        seen = Counter(letter for word in words for letter in letters(word))
        alphabet = sorted(letter for letter, count in seen.items() if count > 1)
        tags = sorted({tag for example in examples for tag in example.tags if tag})
        return cls(tags, alphabet, counts)

    def __contains__(self, word: object) -> bool:
        return f"word:{normal(str(word)).lower()}" in self.counts

    def words(self) -> list[str]:
        """Those of the training text, in small letters."""
        return [key.removeprefix("word:") for key in self.counts if key.startswith("word:")]

    def has_form(self, word: str) -> bool:
        """Whether the training text had this word with exactly these capitals."""
        return f"form:{normal(word)}" in self.counts

    def tag_rows(self, tags: Iterable[str]) -> list[int]:
        return [self._tag_rows[tag] for tag in tags]

    def letter_rows(self, word: str) -> list[int]:
        return [self._letter_rows.get(letter, 0) for letter in letters(word)]

    def feature_rows(self, word: str, dropout_rng: Random | None = None) -> list[int]:
        """Given `dropout_rng`, rare features are dropped at random, to imitate an unknown word."""
        # One draw serves all the features, so those that only this word has are dropped together.
        too_rare = _FEATURE_DROPOUT * (dropout_rng.paretovariate(1) - 1) if dropout_rng else 0
        known = (feature for feature in features(word) if self.counts.get(feature, 0) > too_rare)
        return [self._feature_rows[feature] for feature in known]

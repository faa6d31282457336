"""How many words a tagger gets right."""

from collections.abc import Iterable
from dataclasses import dataclass

from plait.recipes._tagger.corpus import Example, batches
from plait.recipes._tagger.model import WORDS_AT_ONCE, Network


@dataclass
class Score:
    """A word is unknown if the training text did not have it, in upper or lower case.

    Words that the treebank leaves untagged count only in `untagged_words`.
    """

    sentences: int = 0
    words: int = 0
    correct: int = 0
    unknown_words: int = 0
    unknown_correct: int = 0
    untagged_words: int = 0

    @property
    def accuracy(self) -> float:
        return 100 * self.correct / self.words

    @property
    def unknown_accuracy(self) -> float | None:
        return 100 * self.unknown_correct / self.unknown_words if self.unknown_words else None


def evaluate(model: Network, examples: Iterable[Example]) -> Score:
    score = Score()
    for batch in batches(examples, WORDS_AT_ONCE):
        guesses = model.tag([example.words for example in batch])
        for example, guessed in zip(batch, guesses, strict=True):
            score.sentences += 1
            for word, tag, guess in zip(example.words, example.tags, guessed, strict=True):
                if tag is None:
                    score.untagged_words += 1
                    continue
                score.words += 1
                score.correct += guess == tag
                if word not in model.vocabulary:
                    score.unknown_words += 1
                    score.unknown_correct += guess == tag
    return score

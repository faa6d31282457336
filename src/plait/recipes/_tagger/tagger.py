"""A trained tagger, as a Python program uses it."""

import os
import reprlib
from collections.abc import Iterable, Iterator
from typing import Self

from plait.recipes._tagger.corpus import check_limits
from plait.recipes._tagger.files import load_model
from plait.recipes._tagger.model import WORDS_AT_ONCE, Network
from plait.recipes._tagger.multiword import MultiwordTokens
from plait.recipes._tagger.plain_text import Tokenizer


class Tagger:
    """A part-of-speech tagger that `plait tagger train` has made. Get one with `Tagger.load`.

    A sentence is a string, which is cut into words as the treebank would cut it, or a list of
    words, which is taken as it is. Several threads may use one tagger at once.
    """

    def __init__(self, network: Network, multiword: MultiwordTokens | None) -> None:
        self._network = network
        self._tokenizer = Tokenizer(network.vocabulary, multiword or MultiwordTokens())
        # A model of version 1 keeps giving the very output that it always gave.
        self._numbers_sentences = multiword is not None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model's file, of any version so far. No code in it runs."""
        return cls(*load_model(path))

    @property
    def tags(self) -> list[str]:
        """The tags that it chooses among."""
        return list(self._network.vocabulary.tags)

    def tag(self, sentence: str | Iterable[str]) -> list[tuple[str, str]]:
        """Each word of one sentence, with its tag."""
        [tagged] = self._tag_in_batches([sentence])
        return tagged

    def tag_all(self, sentences: Iterable[str | Iterable[str]]) -> Iterator[list[tuple[str, str]]]:
        """What `tag` gives for each sentence, in order. This batches them, so it is faster."""
        if isinstance(sentences, str) or not isinstance(sentences, Iterable):
            raise TypeError(
                f"[Tagger.tag_all] expected a list of sentences, got {reprlib.repr(sentences)}; "
                "for one sentence, call tag"
            )
        return self._tag_in_batches(sentences)

    def _tag_in_batches(
        self, sentences: Iterable[str | Iterable[str]]
    ) -> Iterator[list[tuple[str, str]]]:
        batch, size = [], 0
        for number, sentence in enumerate(sentences, start=1):
            batch.append(self._words(sentence, f"[Tagger] sentence {number}"))
            size += len(batch[-1]) or 1
            if size >= WORDS_AT_ONCE:
                yield from self._tag_batch(batch)
                batch, size = [], 0
        yield from self._tag_batch(batch)

    def _tag_batch(self, batch: list[list[str]]) -> Iterator[list[tuple[str, str]]]:
        tags = iter(self._network.tag([words for words in batch if words]))
        return (list(zip(words, next(tags), strict=True)) if words else [] for words in batch)

    def _words(self, sentence: object, where: str) -> list[str]:
        if isinstance(sentence, str):
            sentence = (word for token in self._tokenizer(sentence) for word in token.words)
        elif not isinstance(sentence, Iterable):
            raise TypeError(f"{where}: expected text or its words, got {reprlib.repr(sentence)}")
        words: list[str] = []
        for word in sentence:
            if not isinstance(word, str):
                raise TypeError(
                    f"{where}: expected words, got {reprlib.repr(word)}; "
                    "for several sentences, call tag_all"
                )
            if not word:
                raise ValueError(f"{where}: expected words, got an empty string")
            words.append(word)
            check_limits(word, len(words), where)
        return words

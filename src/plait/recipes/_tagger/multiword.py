"""Multiword tokens: one token of the text that stands for several words, as "du" for "de le"."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Self

from plait.recipes._tagger.corpus import Example
from plait.recipes._tagger.vocabulary import Vocabulary, normal

APOSTROPHE = re.compile("['\u2019]")


def folded(token: str) -> str:
    """The token in small letters and with straight apostrophes, to match any way of typing it."""
    return APOSTROPHE.sub("'", normal(token).lower())


class MultiwordTokens:
    """What a treebank shows about such tokens.

    Attributes:
        expansions: The words of each token that the treebank expands more often than not.
        clitics: Words with an apostrophe, such as "'s", that it mostly has inside such a token.
    """

    def __init__(
        self, expansions: Mapping[str, list[str]] | None = None, clitics: Iterable[str] = ()
    ) -> None:
        self.expansions, self.clitics = dict(expansions or {}), sorted(clitics)
        # In this order, a token that is in small letters already comes last, and so is kept.
        in_order = sorted(self.expansions.items(), key=lambda item: item[0].islower())
        self._by_folded = {folded(token): words for token, words in in_order}

    @classmethod
    def of(cls, examples: Iterable[Example], vocabulary: Vocabulary | None = None) -> Self:
        """A word such as "e-mail" that `vocabulary` lacks gets itself as its expansion."""
        readings: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        alone: Counter[str] = Counter()
        attached: Counter[str] = Counter()
        for example in examples:
            words = [normal(word) for word in example.words]
            alone.update(words)
            for form, start, stop in example.multiword_tokens:
                token, parts = normal(form), words[start:stop]
                readings[token][tuple(parts)] += 1
                alone.subtract(parts)
                if "".join(parts) == token:
                    attached.update(filter(APOSTROPHE.search, parts))
        # A rare spelling must not outvote the common one, as "Its" for "It's" would "its".
        lead: Counter[str] = Counter()
        for token in {*readings, *alone}:
            lead[folded(token)] += readings.get(token, Counter()).total() - alone[token]
        expansions = {
            token: list(counts.most_common(1)[0][0])
            for token, counts in readings.items()
            if counts.total() > alone[token] and (token.islower() or lead[folded(token)] > 0)
        }
        lacking = [word for word in +alone if vocabulary is not None and word not in vocabulary]
        for word in lacking:
            if not word.isalnum() and lead[folded(word)] < 0:
                expansions.setdefault(word, [word])
        return cls(expansions, {folded(word) for word in attached if attached[word] > alone[word]})

    def __contains__(self, token: str) -> bool:
        return folded(token) in self._by_folded

    def expand_variant(self, token: str) -> list[str] | None:
        """The words of a token that the treebank has only typed in another way, such as "DU"."""
        token = normal(token)
        if not (words := self._by_folded.get(folded(token))):
            return None
        if folded("".join(words)) == folded(token) and len("".join(words)) == len(token):
            letters = iter(token)  # The words are pieces of the token, and keep its spelling.
            return ["".join(next(letters) for _ in word) for word in words]
        if token.isupper() and len(token) > 1:
            return [word.upper() for word in words]
        first, *others = (word.lower() for word in words)
        return [first.capitalize() if token[0].isupper() else first, *others]

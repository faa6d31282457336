"""Turns plain text into words and into CoNLL-U, in any language, by what the treebank had."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from plait.recipes._tagger.corpus import check_limits
from plait.recipes._tagger.multiword import APOSTROPHE, MultiwordTokens, folded
from plait.recipes._tagger.vocabulary import Vocabulary, normal

# A grapheme is what a reader sees as one character: a letter with its accents, a flag, an emoji.
_GRAPHEME = regex.compile(r"\X")
# This is matched against an outline of the text, which has one character for each grapheme: "a" for
# a letter, "0" for a digit, and the first code point of anything else.
_PIECE = re.compile(
    r"""  a+://\S*[a0/]                                              # A web address,
        | [a0][a0._+-]{0,63} @ [a0][a0.-]*[a0]                       # an email address,
        | [a0]+ (?: (?:['\u2019.@_] | (?<=0)[,:](?=0)) [a0]+ )*      # a word or a number,
        | (?P<symbol>\S)                                             # or any other symbol.
    """,
    re.VERBOSE,
)


class Token(NamedTuple):
    """A stretch of the text, and its words: itself alone, unless it is a multiword token."""

    form: str
    words: list[str]


class Tokenizer:
    """Cuts a sentence as the treebank would, as far as its words and multiword tokens show."""

    def __init__(self, vocabulary: Vocabulary, multiword: MultiwordTokens) -> None:
        self.vocabulary, self.multiword = vocabulary, multiword
        known = [*vocabulary.words(), *multiword.expansions]
        # Those that may be several pieces, sorted so that a prefix can be looked up.
        self._compounds = sorted(folded(word).casefold() for word in known if not word.isalpha())

    def __call__(self, text: str) -> Iterator[Token]:
        """Split punctuation off words, and then join the longest runs that make a known token."""
        text = " ".join(text.removeprefix("\ufeff").split())
        pieces = _pieces(text)
        first = 0
        while first < len(pieces):
            start, last = pieces[first][0], first
            for end in range(first + 1, len(pieces)):
                if not self._begins_a_word(form := text[start : pieces[end][1]]):
                    break
                # A full stop at the very end is the sentence's, after a word such as "no" or "in".
                is_final = end == len(pieces) - 1 and form.endswith(".")
                if self._knows(form) and not (is_final and self._knows(form[:-1])):
                    last = end
            yield from self._split_at_apostrophe(text[start : pieces[last][1]])
            first = last + 1

    def _begins_a_word(self, form: str) -> bool:
        at = bisect.bisect_left(self._compounds, prefix := folded(form).casefold())
        return at < len(self._compounds) and self._compounds[at].startswith(prefix)

    def _knows(self, form: str) -> bool:
        return form in self.vocabulary or folded(form) in self.vocabulary or form in self.multiword

    def _split_at_apostrophe(self, form: str) -> list[Token]:
        """Split a known part with an apostrophe, such as "n't", "'s" or "l'", from the rest."""
        graphemes = _graphemes(form) if APOSTROPHE.search(form) and not self._knows(form) else []
        at = next((at for at, one in enumerate(graphemes) if APOSTROPHE.match(one)), 0)
        for edge in (at - 1, at, at + 1):
            if 0 < edge < len(graphemes):
                left, right = "".join(graphemes[:edge]), "".join(graphemes[edge:])
                part = left if edge > at else right
                if self._knows(part):
                    if folded(part) in self.multiword.clitics:
                        return [Token(form, [left, right])]
                    return [self._token(left), self._token(right)]
        return [self._token(form)]

    def _token(self, form: str) -> Token:
        """The treebank's exact spelling decides first, so "Al" can be a name and "al" two words."""
        words = self.multiword.expansions.get(normal(form))
        if words is None and not self.vocabulary.has_form(form):
            plain = folded(form)
            if plain in self.multiword.expansions or not self.vocabulary.has_form(plain):
                words = self.multiword.expand_variant(form)
        return Token(form, words or [form])


def as_conllu(
    lines: Iterable[str], name: str, tokenizer: Tokenizer | None, with_ids: bool = True
) -> Iterator[str]:
    """Each line is a sentence. With no tokenizer, it is cut at white space alone."""
    for number, line in enumerate(lines, start=1):
        text, end, position = " ".join(line.split()), 0, 0
        if not text:
            continue
        if with_ids:
            yield f"# sent_id = {number}\n"
        yield f"# text = {text}\n"
        tokens = tokenizer(text) if tokenizer else (Token(word, [word]) for word in text.split())
        for form, words in tokens:
            end = text.index(form, end) + len(form)
            misc = "SpaceAfter=No" if text[end : end + 1].strip() else "_"
            if len(words) > 1:  # The spacing belongs to the token's own line.
                yield _row(f"{position + 1}-{position + len(words)}", form, misc)
                misc = "_"
            for word in words:
                position += 1
                check_limits(word, position, f"{name}, line {number}")
                yield _row(str(position), word, misc)
        yield "\n"


def _row(word_id: str, form: str, misc: str) -> str:
    return "\t".join([word_id, form, *"_" * 7, misc]) + "\n"


def _pieces(text: str) -> list[tuple[int, int]]:
    """The start and end of each word, number, address, or run of one symbol such as "..."."""
    graphemes = _graphemes(text)
    offsets = [0, *itertools.accumulate(map(len, graphemes))]
    pieces: list[tuple[int, int]] = []
    last_symbol = None
    for match in _PIECE.finditer("".join(map(_outline, graphemes))):
        start, end = offsets[match.start()], offsets[match.end()]
        symbol = text[start:end] if match["symbol"] else None
        if symbol and symbol == last_symbol and start == pieces[-1][1]:
            start, _ = pieces.pop()
        pieces.append((start, end))
        last_symbol = symbol
    return pieces


def _graphemes(text: str) -> list[str]:
    """A space always stands alone, although Unicode would join an accent after it to it."""
    if text.isascii():
        return list(text)
    return [one for part in re.split("( )", text) for one in _GRAPHEME.findall(part)]


def _outline(grapheme: str) -> str:
    kind = unicodedata.category(grapheme[0])
    # Unlike \w, this counts the marks and joiners that many scripts have inside words.
    return "0" if kind[0] == "N" else "a" if kind[0] in "LM" or kind == "Cf" else grapheme[0]

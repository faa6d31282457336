"""Turns plain text into CoNLL-U. It tokenizes by the tagger's vocabulary, in any language."""

import re
import unicodedata
from collections.abc import Container, Iterable, Iterator

from plait.recipes._tagger.corpus import check_limits

_MOST_PIECES = 4  # The most tokens that join into one known word, such as "U.S.".
_APOSTROPHE = re.compile("['\u2019]")
# This is matched against a copy of the text in which every letter is "a" and every digit "0".
_PIECE = re.compile(
    r"""  a+://\S*[a0/]                                              # A web address,
        | [a0]+ (?: (?:['\u2019.@_] | (?<=0)[,:](?=0)) [a0]+ )*      # a word or a number,
        | (\S)\1*                                                    # or a mark, maybe repeated.
    """,
    re.VERBOSE,
)


def as_conllu(lines: Iterable[str], name: str, known: Container[str] | None) -> Iterator[str]:
    """Each line is a sentence. With no `known` words, it is cut at white space alone."""
    for number, line in enumerate(lines, start=1):
        text, end = " ".join(line.split()), 0
        if not text:
            continue
        yield f"# text = {text}\n"
        for position, word in enumerate(cut(text, known) if known else text.split(), start=1):
            check_limits(word, position, name, number)
            end = text.index(word, end) + len(word)
            misc = "SpaceAfter=No" if text[end : end + 1].strip() else "_"
            yield "\t".join([str(position), word, *"_" * 7, misc]) + "\n"
        yield "\n"


def cut(text: str, known: Container[str]) -> Iterator[str]:
    """Split punctuation off words, and then join the longest runs that make a known word."""
    pieces = [match.span() for match in _PIECE.finditer("".join(map(_outline, text)))]
    # A full stop at the very end is the sentence's, even after "no" or "in".
    joinable = len(pieces) - text.endswith(".")
    first = 0
    while first < len(pieces):
        start = pieces[first][0]
        ends = range(min(first + _MOST_PIECES, joinable) - 1, first, -1)
        last = next((last for last in ends if text[start : pieces[last][1]] in known), first)
        yield from _without_contraction(text[start : pieces[last][1]], known)
        first = last + 1


def _outline(character: str) -> str:
    kind = unicodedata.category(character)
    # Unlike \w, this counts the marks and joiners that many scripts have inside words.
    return "0" if kind[0] == "N" else "a" if kind[0] in "LM" or kind == "Cf" else character


def _without_contraction(word: str, known: Container[str]) -> list[str]:
    """Split a known piece with an apostrophe, such as "n't", "'s" or "l'", from the rest."""
    if (apostrophe := _APOSTROPHE.search(word)) and word not in known:
        at = apostrophe.start()
        for edge, piece in [(at - 1, word[at - 1 :]), (at, word[at:]), (at + 1, word[: at + 1])]:
            if 0 < edge < len(word) and piece in known:
                return [word[:edge], word[edge:]]
    return [word]

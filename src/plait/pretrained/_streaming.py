"""Turns tokens into text as they come."""

from collections.abc import Callable, Iterable, Iterator, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # What the first bytes of a character decode to.


def whole_characters(
    decode: Callable[[list[int]], str], tokens: Iterable[int], earlier: Sequence[int]
) -> Iterator[str]:
    """What each token adds to the text, which is nothing if it ends inside a character.

    A token's text depends on those before it, so it is decoded with the last few of them.
    """
    window = _context(decode, earlier)
    shown = len(decode(window).rstrip(_UNFINISHED))
    for token in tokens:
        window.append(token)
        text = decode(window)
        whole = text.rstrip(_UNFINISHED)
        yield whole[shown:]
        shown = max(shown, len(whole))
        if whole == text:
            window = _context(decode, window)
            shown = len(decode(window))
    yield decode(window)[shown:]


def _context(decode: Callable[[list[int]], str], tokens: Sequence[int]) -> list[int]:
    """A few of the last tokens, which give some text and start at a character's first byte."""
    for count in range(1, min(len(tokens), 8)):
        if decode(last := list(tokens[-count:]))[:1] not in ("", _UNFINISHED):
            return last
    return list(tokens)


def until(stops: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """The text before the first stop string. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if places := [at for stop in stops if (at := held.find(stop)) >= 0]:
            held = held[: min(places)]
            break
        starts = (at for at in range(len(held)) if any(s.startswith(held[at:]) for s in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held

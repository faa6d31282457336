"""Hugging Face's tokenizers, through the few calls that its versions 0.x and 1.x share."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from plait._base import describe, whole_number
from plait.pretrained._extra import require


class Tokenizer:
    """Cuts text into word pieces. It never pads or truncates, whatever its file says.

    Attributes:
        before, after: The ids of the special tokens that go around a text.
        added: Each token that is matched whole, as tokenizer.json describes it.
    """

    def __init__(self, definition: str) -> None:
        library = require("tokenizers")
        self.definition = definition
        try:
            parts = json.loads(definition) | {"padding": None, "truncation": None}
            native = library.Tokenizer.from_str(json.dumps(parts))
            self._native = native.compile() if hasattr(native, "compile") else native
            single, self._pair = _templates(parts.get("post_processor"))
        except Exception as error:  # Version 0.x raises no narrower class.
            raise ValueError(f"[pretrained] expected a valid tokenizer.json: {error}") from None
        ids: list[Any] = [item for item, _ in single]
        self.before: list[int] = ids[: ids.index("A")]
        self.after: list[int] = ids[ids.index("A") + 1 :]
        self.added: list[dict[str, Any]] = parts.get("added_tokens") or []
        model = parts["model"]
        self._unknown = model.get("unk_id") or self.id_of(model.get("unk_token") or "")

    def ids(self, text: str) -> list[int]:
        """Without the special tokens."""
        ids: list[int] = self._native.encode(text, add_special_tokens=False).ids
        return ids

    def ids_of_word(self, word: str) -> list[int]:
        """At least one id, even for a word of characters that the tokenizer drops."""
        # RoBERTa's pieces mark the start of a word by the space before it.
        return self.ids(" " + word) or [self._unknown or 0]

    def pair(self, first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
        """The ids of two texts among their special tokens, and the type of each."""
        texts: dict[int | str, list[int]] = {"A": first, "B": second}
        tokens = [(one, kind) for item, kind in self._pair for one in texts.get(item, [item])]
        return [int(one) for one, _ in tokens], [kind for _, kind in tokens]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Where each of `ids(text)` starts and ends in the text.

        Version 1.x does not say. But a text that is cut after a token gives the tokens up to it,
        so it is cut at each character, a word at a time.
        """
        offsets: list[tuple[int, int]] = []
        context = 0  # The word before is read too, since a text's first word may be special.
        for word in re.finditer(r"\s*\S+|\s+", text):
            offsets += _spans(text, word.start(), self._ends(text, context, word))
            context = word.start()
        if len(offsets) != len(self.ids(text)):
            raise ValueError("[offsets] expected a text in which no token spans several words")
        return offsets

    def _ends(self, text: str, context: int, word: re.Match[str]) -> dict[int, int]:
        """Where the word's first so many tokens end, unless that is inside a character."""
        known = len(self.ids(text[context : word.start()]))
        ids, ends = self.ids(text[context : word.end()])[known:], {}
        if len(ids) > 1:
            for end in range(word.start() + 1, word.end()):
                if (cut := self.ids(text[context:end])[known:]) == ids[: len(cut)]:
                    ends[len(cut)] = end
            # Spaces alone make other tokens than they do before a word.
            if (bare := self.ids(letters := word[0].lstrip())) == ids[-len(bare) :]:
                ends[len(ids) - len(bare)] = word.end() - len(letters)
        return ends | {len(ids): word.end()}

    def lowered(self, text: str) -> str:
        """In lower case, letter by letter, but for the tokens that are matched as written."""
        kept = [re.escape(token["content"]) for token in self.added if not token["normalized"]]
        return re.sub(f"({'|'.join(kept) or '(?!)'})|.", lambda one: one[1] or one[0].lower(), text)

    def text(self, ids: list[int], special: bool = True) -> str:
        text: str = self._native.decode(ids, skip_special_tokens=not special)
        return text

    def id_of(self, piece: str) -> int | None:
        number: int | None = self._native.token_to_id(piece)
        return number

    def piece(self, number: int) -> str | None:
        piece: str | None = self._native.id_to_token(number) if 0 <= number < 2**32 else None
        return piece

    def pieces(self, ids: Iterable[int]) -> list[str]:
        pieces = []
        for number in ids:
            if (piece := self.piece(whole_number("pieces", "an id", number))) is None:
                raise IndexError(f"[pieces] expected an id of the vocabulary, got {number}")
            pieces.append(piece)
        return pieces

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.definition,)

    def __deepcopy__(self, memo: object) -> "Tokenizer":
        return self  # It never changes.


def checked_text(owner: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"[{owner}] expected one string, got {describe(text)}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"[{owner}] expected whole characters, got the lone surrogate {text[error.start]!r} at "
            f'{error.start}; text.encode(errors="replace").decode() replaces it'
        ) from None
    return text


def _spans(text: str, start: int, ends: dict[int, int]) -> Iterator[tuple[int, int]]:
    start = ends.get(0, start)
    for number in range(1, max(ends) + 1):
        end = ends[min(known for known in ends if known >= number)]
        yield end - len(text[start:end].lstrip()), end
        start = ends.get(number, start)


_Template = list[tuple[int | str, int]]  # Each is an id, or "A" or "B" for a text, with its type.


def _templates(processor: Any) -> tuple[_Template, _Template]:
    """What a post-processor makes of one text, and of a pair."""
    processor = processor or {"processors": []}
    for step in processor.get("processors", [processor]):
        if step["type"] == "TemplateProcessing":
            return _items(step, "single"), _items(step, "pair")
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            cls, sep = step["cls"][1], step["sep"][1]
            single: _Template = [(cls, 0), ("A", 0), (sep, 0)]
            if step["type"] == "BertProcessing":
                return single, [*single, ("B", 1), (sep, 1)]
            return single, [*single, (sep, 0), ("B", 0), (sep, 0)]
    return [("A", 0)], [("A", 0), ("B", 1)]


def _items(step: Any, name: str) -> _Template:
    return [
        (one, item["type_id"])
        for entry in step[name]
        for kind, item in entry.items()
        for one in (
            [item["id"]] if kind == "Sequence" else step["special_tokens"][item["id"]]["ids"]
        )
    ]

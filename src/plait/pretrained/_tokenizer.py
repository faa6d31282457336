"""Hugging Face's tokenizers, through the few calls that its versions 0.x and 1.x share."""

import json
from typing import Any

from plait.pretrained._extra import require


class Tokenizer:
    """Cuts text into word pieces. It never pads or truncates, whatever its file says.

    Attributes:
        before, after: The ids of the special tokens that go around a text.
    """

    def __init__(self, definition: str) -> None:
        library = require("tokenizers")
        self._definition = definition
        try:
            parts = json.loads(definition) | {"padding": None, "truncation": None}
            native = library.Tokenizer.from_str(json.dumps(parts))
            self._native = native.compile() if hasattr(native, "compile") else native
            bare, whole = self.ids("a"), self._native.encode("a").ids
            start = whole.index(bare[0])
        except Exception as error:  # Version 0.x raises no narrower class.
            raise ValueError(f"[pretrained] expected a valid tokenizer.json: {error}") from None
        self.before: list[int] = whole[:start]
        self.after: list[int] = whole[start + len(bare) :]
        model = parts["model"]
        self._unknown = model.get("unk_id") or self._native.token_to_id(
            model.get("unk_token") or ""
        )

    def ids(self, text: str) -> list[int]:
        """Without the special tokens."""
        ids: list[int] = self._native.encode(text, add_special_tokens=False).ids
        return ids

    def ids_of_word(self, word: str) -> list[int]:
        """At least one id, even for a word of characters that the tokenizer drops."""
        # RoBERTa's pieces mark the start of a word by the space before it.
        return self.ids(" " + word) or [self._unknown or 0]

    def piece(self, number: int) -> str | None:
        piece: str | None = self._native.id_to_token(number) if 0 <= number < 2**32 else None
        return piece

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._definition,)

    def __deepcopy__(self, memo: object) -> "Tokenizer":
        return self  # It never changes.


def word_piece_definition(pieces: list[str], options: dict[str, Any]) -> str:
    """A tokenizer.json for an older BERT, from its vocab.txt and its tokenizer_config.json."""
    ids = {piece: number for number, piece in enumerate(pieces)}
    special = {}
    for role in ("cls", "sep", "unk", "pad", "mask"):
        given = options.get(f"{role}_token") or f"[{role.upper()}]"
        special[role] = given["content"] if isinstance(given, dict) else given
        if special[role] not in ids:
            raise ValueError(f"[pretrained] expected the token {special[role]} in vocab.txt")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, **flags}
            for token in sorted(special.values(), key=ids.__getitem__)
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": options.get("tokenize_chinese_chars", True),
            "strip_accents": options.get("strip_accents"),
            "lowercase": options.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            **{role: [special[role], ids[special[role]]] for role in ("cls", "sep")},
        },
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "unk_token": special["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }
    return json.dumps(definition)

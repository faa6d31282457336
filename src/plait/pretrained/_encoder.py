import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Literal, cast

from plait import nn, ops
from plait._base import describe, whole_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_indices
from plait.pretrained._settings import ACTIVATIONS, POOLINGS, Settings
from plait.pretrained._tokenizer import Tokenizer


class Encoder(nn.Module):
    """A transformer with its tokenizer, as `load` gives it. It takes one text, with no padding.

    Its parts are the tables `tokens`, `positions` and `types`, their `norm`, and the list `layers`.
    `Encoder(encoder.settings)` makes one like it, with random weights, for `plait.load` to fill.

    Attributes:
        width: The width of its states.
        max_tokens: The most tokens that it reads at once, counting the special ones.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        try:
            self._settings = Settings(**settings)
        except TypeError as error:
            raise TypeError(
                f"[Encoder] expected another encoder's settings ({error}); "
                "plait.pretrained.load reads a model"
            ) from None
        self._build(self._settings)

    def _build(self, settings: Settings) -> None:
        self._tokenizer = Tokenizer(settings.tokenizer)
        self.width = width = settings.width
        self.max_tokens = settings.positions - settings.first_position
        self.tokens = nn.Embedding(settings.vocabulary, width)
        self.positions = nn.Embedding(settings.positions, width)
        self.types = nn.Embedding(settings.types, width) if settings.types else None
        self.norm, self.dropout = nn.LayerNorm(width, settings.eps), nn.Dropout(settings.dropout)
        self.layers = [
            nn.TransformerEncoderLayer(
                width,
                settings.heads,
                settings.hidden,
                dropout=settings.dropout,
                attention_dropout=settings.attention_dropout,
                activation=ACTIVATIONS[settings.activation],
                eps=settings.eps,
            )
            for _ in range(settings.layers)
        ]
        # The layers that `embed` applies after pooling. Most models have none.
        self.dense = [
            nn.Linear(*cast(tuple[int, int, bool], step[1:4]))
            for step in settings.steps
            if step[0] == "dense"
        ]

    @property
    def settings(self) -> dict[str, Any]:
        """All but its weights, with the tokenizer, as values that JSON can hold."""
        return self._settings._asdict()

    def __call__(self, ids: TensorLike, types: TensorLike | None = None) -> Tensor:
        """The last layer's states, of shape (tokens, width).

        Args:
            ids: The tokens of one text, with the special ones, as `tokenize` gives them.
            types: For a pair of texts, which of the two each token belongs to: 0 or 1.
        """
        if isinstance(ids, str):
            raise TypeError(
                "[Encoder] expected ids, got text; call encoder(encoder.tokenize(text))"
            )
        ids = as_indices("Encoder", ids)
        if ids.ndim != 1 or not ids.size:
            raise ValueError(
                f"[Encoder] expected the ids of one text, got shape {ids.shape}; "
                "for several texts, call it on each"
            )
        _check_length("Encoder", len(ids), self.max_tokens, "tokenize it with truncate=True")
        first = self._settings.first_position
        states = self.tokens(ids) + self.positions(list(range(first, first + len(ids))))
        if self.types is not None:
            states = states + self.types(0 if types is None else types)
        elif types is not None:
            raise ValueError("[Encoder] expected no types, since this model has none")
        states = self.dropout(self.norm(states))
        for layer in self.layers:
            states = layer(states)
        return states

    def tokenize(self, text: str, *, truncate: bool = False) -> list[int]:
        """The ids of a text's word pieces, between the model's special tokens.

        Args:
            truncate: Drops the end of a text that has more than `max_tokens`, instead of raising.
        """
        ids = self._tokenizer.ids(_checked_text("tokenize", text))
        return self._framed("tokenize", ids, self.max_tokens, truncate)

    def tokenize_words(
        self, words: Iterable[str], *, truncate: bool = False
    ) -> tuple[list[int], list[range]]:
        """The ids of a sentence that is cut into words already, and each word's positions in them.

        Every word has at least one piece.

        Args:
            truncate: Drops the words that do not fit whole, instead of raising.
        """
        pieces = self._pieces_of(words)
        ends = list(itertools.accumulate(map(len, pieces), initial=len(self._tokenizer.before)))
        while truncate and pieces and ends[-1] + len(self._tokenizer.after) > self.max_tokens:
            del pieces[-1], ends[-1]
        ids = self._framed("tokenize_words", [*itertools.chain(*pieces)], self.max_tokens, False)
        return ids, list(itertools.starmap(range, itertools.pairwise(ends)))

    def encode_words(
        self,
        words: Iterable[str],
        *,
        pool: Literal["first", "mean"] = "first",
        truncate: bool = False,
    ) -> Tensor:
        """A state for each word, of shape (words, width).

        Args:
            pool: Whether a word gets the state of its first piece, or the mean of all its pieces'.
            truncate: As for `tokenize_words`. The words that are dropped get no row.
        """
        if pool not in ("first", "mean"):
            raise ValueError(f'[encode_words] expected pool="first" or "mean", got {pool!r}')
        ids, spans = self.tokenize_words(words, truncate=truncate)
        states = self(ids)
        if pool == "first" or not spans:
            return states[[span.start for span in spans]]
        return ops.stack([states[span.start : span.stop].mean(0) for span in spans])

    def embed(self, text: str, *, truncate: bool = False) -> Tensor:
        """One vector for a text, pooled as the model's sentence-transformers files say.

        A model without such files gives the mean of its states.

        Args:
            truncate: As for `tokenize`. Those files may set a lower limit than `max_tokens`.
        """
        settings = self._settings
        if settings.unsupported:
            raise ValueError(
                f"[embed] this model's files ask for {settings.unsupported}, which plait lacks; "
                "pool the encoder's states yourself"
            )
        text = settings.prompt + _checked_text("embed", text)
        ids = self._tokenizer.ids(text.lower() if settings.lowercase else text)
        limit = min(self.max_tokens, settings.embedding_tokens or self.max_tokens)
        states = self(self._framed("embed", ids, limit, truncate))
        vector = ops.concat([POOLINGS[name](states) for name in settings.pooling])
        dense = iter(self.dense)
        for kind, *details in settings.steps:
            if kind == "normalize":
                vector = vector / ops.maximum(ops.sqrt((vector * vector).sum()), 1e-12)
            else:
                vector = next(dense)(vector)
                vector = ACTIVATIONS[str(details[-1])](vector) if details[-1] else vector
        return vector[: settings.embedding_width]

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """The word piece that each id stands for."""
        pieces = []
        for number in ids:
            if (piece := self._tokenizer.piece(whole_number("pieces", "an id", number))) is None:
                raise IndexError(f"[pieces] expected an id of the vocabulary, got {number}")
            pieces.append(piece)
        return pieces

    def _pieces_of(self, words: Iterable[str]) -> list[list[int]]:
        if isinstance(words, str) or not isinstance(words, Iterable):
            raise TypeError(f"[tokenize_words] expected a list of words, got {describe(words)}")
        return [self._tokenizer.ids_of_word(_checked_text("tokenize_words", w)) for w in words]

    def _framed(self, owner: str, ids: list[int], limit: int, truncate: bool) -> list[int]:
        """The ids between the special tokens."""
        before, after = self._tokenizer.before, self._tokenizer.after
        if truncate:
            ids = ids[: limit - len(before) - len(after)]
        framed = before + ids + after
        _check_length(owner, len(framed), limit, "split the text, or pass truncate=True")
        return framed


def _checked_text(owner: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"[{owner}] expected one string, got {describe(text)}")
    return text


def _check_length(owner: str, length: int, limit: int, fix: str) -> None:
    if length > limit:
        raise ValueError(f"[{owner}] expected at most {limit} tokens, got {length:,}; {fix}")

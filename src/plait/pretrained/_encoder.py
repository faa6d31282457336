import copy
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, cast

from plait import nn, ops
from plait._base import describe
from plait.engine import Tensor, compile
from plait.engine.internal import TensorLike, as_indices
from plait.nn.internal import shapes_only
from plait.pretrained._encoder_layers import distance_bias, make_layers, make_norm
from plait.pretrained._filling import Source, at_random, check_format, fill, float_matrices
from plait.pretrained._heads import Entity, Head, find_entities
from plait.pretrained._settings import ACTIVATIONS, POOLINGS, Settings, checked_settings
from plait.pretrained._tokenizer import Tokenizer, checked_text

_TOO_LONG = "split the text, or pass truncate=True"


class Encoder(nn.Module):
    """A transformer with its tokenizer, as `load` gives it. It takes one text, with no padding.

    Its parts are the tables `tokens`, `positions` and `types`, their `norm`, the list `layers`, and
    a `head` if one was asked for. `Encoder(encoder.settings)` makes one like it, with random
    weights, for `plait.load` to fill.

    Args:
        weights: The format of its matrices, as for `load`.

    Attributes:
        width: The width of its states.
        max_tokens: The most tokens that it reads at once, counting the special ones.
    """

    # Most encoders lack these parts.
    head: Head | None = None
    distances: nn.Embedding | None = None
    last_norm: nn.LayerNorm | None = None

    def __init__(self, settings: Mapping[str, Any], *, weights: str = "float32") -> None:
        check_format("Encoder", weights)
        self._build(checked_settings("Encoder", Settings, settings), at_random, weights)

    def _build(self, settings: Settings, source: Source, weights: str) -> Self:
        self._settings, self._tokenizer = settings, Tokenizer(settings.tokenizer)
        self.width = width = settings.width
        self.max_tokens = settings.positions - settings.first_position
        with shapes_only():
            self.tokens = nn.Embedding(settings.vocabulary, width)
            self.positions = None if settings.rotary else nn.Embedding(settings.positions, width)
            self.types = nn.Embedding(settings.types, width) if settings.types else None
            self.norm, self.dropout = make_norm(settings), nn.Dropout(settings.dropout)
            self.layers = make_layers(settings)
            if settings.distance_buckets:
                self.distances = nn.Embedding(settings.distance_buckets, settings.heads)
            if settings.rotary:
                self.last_norm = make_norm(settings)
            # The layers that `embed` applies after pooling. Most models have none.
            self.dense = [
                nn.Linear(*cast(tuple[int, int, bool], step[1:4]))
                for step in settings.steps
                if step[0] == "dense"
            ]
        fill(self, source, weights, settings.float_matrices)
        if settings.head:  # It stays in float32, so it can be trained over narrow weights too.
            with shapes_only():
                self.head = Head(settings, self.tokens)
            fill(self, source, "float32")
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """All but its weights, with the tokenizer, as values that JSON can hold."""
        return copy.deepcopy(self._settings._asdict()) | {"float_matrices": float_matrices(self)}

    @property
    def labels(self) -> list[str]:
        """What each score of its head is for. A head for masked words has none."""
        return list(self.head.settings.labels) if self.head else []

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
        states = self.tokens(ids)
        if self.positions is not None:
            states = states + self.positions(self._positions_of(ids))
        if self.types is not None:
            states = states + self.types(0 if types is None else _checked_types(types, ids))
        elif types is not None:
            raise ValueError("[Encoder] expected no types, since this model has none")
        states = self.dropout(self.norm(states))
        bias = [] if self.distances is None else [distance_bias(self.distances, len(ids))]
        # Other layers read the length, and so would be traced again for each.
        run = _traced_layers if self.distances is None and self.last_norm is None else _run_layers
        states = run(self, states, *bias)
        return states if self.last_norm is None else self.last_norm(states)

    def _positions_of(self, ids: Tensor) -> TensorLike:
        if not self._settings.first_position:
            return list(range(len(ids)))
        # RoBERTa and MPNet do not count a padding token, and give it the position of its id.
        padding = self._settings.first_position - 1
        counted = ops.where(ids == padding, 0, 1)
        return counted.cumsum() * counted + padding

    def tokenize(self, text: str, *, truncate: bool = False) -> list[int]:
        """The ids of a text's word pieces, between the model's special tokens.

        Args:
            truncate: Cuts a long text to the tokenizer's own limit, on its own side. Otherwise one
                of more than `max_tokens` raises.
        """
        ids = self._tokenizer.ids(checked_text("tokenize", text))
        return self._framed("tokenize", ids, self._limit(truncate), truncate)

    def tokenize_pair(
        self, first: str, second: str, *, truncate: bool = False
    ) -> tuple[list[int], list[int] | None]:
        """The ids and the types of two texts that are read together, such as a query and a passage.

        Args:
            truncate: As for `tokenize`. The longer text is cut first.
        """
        tokenizer, limit = self._tokenizer, self._limit(truncate)
        texts = [tokenizer.ids(checked_text("tokenize_pair", text)) for text in (first, second)]
        if truncate:
            room = limit - len(tokenizer.pair([], [])[0])
            shorter, longer = sorted(texts, key=len)
            shorter[:] = self._cut(shorter, max(room // 2, room - len(longer)))
            longer[:] = self._cut(longer, room - len(shorter))
        ids, types = tokenizer.pair(*texts)
        _check_length("tokenize_pair", len(ids), limit, _TOO_LONG)
        return ids, types if self._settings.pair_types and self._settings.types > 1 else None

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Where each of `tokenize(text)` starts and ends. Those around the text get (0, 0)."""
        tokenizer = self._tokenizer
        inner = tokenizer.offsets(checked_text("offsets", text))
        return [(0, 0)] * len(tokenizer.before) + inner + [(0, 0)] * len(tokenizer.after)

    def tokenize_words(
        self, words: Iterable[str], *, truncate: bool = False
    ) -> tuple[list[int], list[range]]:
        """The ids of a sentence that is cut into words already, and each word's positions in them.

        Every word has at least one piece.

        Args:
            truncate: Drops the last words, which do not fit whole, instead of raising.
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

    def embed(self, text: str, *, prompt: str | None = None, truncate: bool = False) -> Tensor:
        """One vector for a text, pooled as the model's sentence-transformers files say.

        A model without such files gives the mean of its states, unless it is a classifier, such as
        a cross-encoder, which raises.

        Args:
            prompt: The name of one of the prompts in those files, such as `"query"`, to put before
                the text in the place of their default.
            truncate: As for `tokenize`. Those files may set a lower limit than `max_tokens`.
        """
        settings, tokenizer = self._settings, self._tokenizer
        if settings.unsupported:
            raise ValueError(
                f"[embed] expected an embedder that plait can run, got a model with "
                f"{settings.unsupported}; load a head with head=True, or pool the states yourself"
            )
        if prompt is not None and not (isinstance(prompt, str) and prompt in settings.prompts):
            raise ValueError(
                f"[embed] expected the name of one of the model's prompts, "
                f"{list(settings.prompts)}, got {prompt!r}"
            )

        def ids_of(text: str) -> list[int]:
            return tokenizer.ids(tokenizer.lowered(text) if settings.lowercase else text)

        start = settings.prompt if prompt is None else settings.prompts[prompt]
        ids = ids_of(start + checked_text("embed", text))
        limit = min(self.max_tokens, settings.embedding_tokens or self.max_tokens)
        states = self(self._framed("embed", ids, limit, truncate))
        first = 0
        if start and not settings.pools_prompt:
            first = min(len(tokenizer.before) + len(ids_of(start)), len(states) - 1)
            states = states[first:]
        vector = ops.concat([POOLINGS[name](states, first) for name in settings.pooling])
        dense = iter(self.dense)
        for kind, *details in settings.steps:
            if kind == "normalize":
                vector = vector / ops.maximum(ops.sqrt((vector * vector).sum()), 1e-12)
            else:
                vector = next(dense)(vector)
                vector = ACTIVATIONS[str(details[-1])](vector) if details[-1] else vector
        return vector[: settings.embedding_width]

    def classify(self, text: str, pair: str | None = None, *, truncate: bool = False) -> Tensor:
        """The head's raw scores, one for each of `labels`.

        A head for tokens gives a row of them for each token. One for masked words gives each token
        a score for each piece of the vocabulary.

        Args:
            pair: A second text, as for `tokenize_pair`.
            truncate: As for `tokenize`.
        """
        head = self._head("classify")
        if pair is None:
            return head(self(self.tokenize(text, truncate=truncate)))
        return head(self(*self.tokenize_pair(text, pair, truncate=truncate)))

    def entities(self, text: str) -> list[Entity]:
        """The spans that a head for tokens labels, by the label of each word's first piece.

        Labels such as B-PER and I-PER are joined into entities, and O marks a word outside any.
        """
        self._head("entities", "tokens")
        probabilities = ops.stop_gradient(ops.softmax(self.classify(text))).numpy()
        return find_entities(text, self.offsets(text), probabilities, self.labels)

    def fill_mask(self, text: str, count: int = 5) -> list[list[tuple[str, float]]]:
        """For each mask token, the likeliest pieces as text, with their probabilities."""
        head, mask = self._head("fill_mask", "masked"), self._settings.mask_token
        ids, mask_id = self.tokenize(text), self._tokenizer.id_of(mask)
        if not (places := [at for at, token in enumerate(ids) if token == mask_id]):
            raise ValueError(f"[fill_mask] expected {mask or 'a mask token'} in the text, got none")
        best = ops.topk(ops.stop_gradient(ops.softmax(head(self(ids)[places]))), count)
        return [
            [(self._tokenizer.text([n]), p) for n, p in zip(tokens, values, strict=True)]
            for tokens, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """The word piece that each id stands for."""
        return self._tokenizer.pieces(ids)

    def _head(self, owner: str, kind: str | None = None) -> Head:
        if self.head is None:
            raise ValueError(f"[{owner}] expected a model with a head; load it with head=True")
        if kind not in (None, own := self.head.settings.kind):
            raise ValueError(f'[{owner}] expected a head of the kind "{kind}", got "{own}"')
        return self.head

    def _pieces_of(self, words: Iterable[str]) -> list[list[int]]:
        if isinstance(words, str) or not isinstance(words, Iterable):
            raise TypeError(f"[tokenize_words] expected a list of words, got {describe(words)}")
        return [self._tokenizer.ids_of_word(checked_text("tokenize_words", w)) for w in words]

    def _limit(self, truncate: bool) -> int:
        own = self._settings.truncation_tokens
        return min(own, self.max_tokens) if truncate and own else self.max_tokens

    def _cut(self, ids: list[int], count: int) -> list[int]:
        is_left = self._settings.truncation_side == "left"
        return ids[max(0, len(ids) - count) :] if is_left else ids[: max(0, count)]

    def _framed(self, owner: str, ids: list[int], limit: int, truncate: bool) -> list[int]:
        """The ids between the special tokens."""
        before, after = self._tokenizer.before, self._tokenizer.after
        if truncate:
            ids = self._cut(ids, limit - len(before) - len(after))
        framed = before + ids + after
        _check_length(owner, len(framed), limit, _TOO_LONG)
        return framed


def _run_layers(encoder: Encoder, states: Tensor, *bias: Tensor) -> Tensor:
    for layer in encoder.layers:
        states = layer(states, *bias)
    return states


_traced_layers = compile(_run_layers)


def _checked_types(types: TensorLike, ids: Tensor) -> Tensor:
    types = as_indices("Encoder", types)
    if types.shape not in (ids.shape, ()):
        raise ValueError(
            f"[Encoder] expected a type for each of {len(ids)} ids, got shape {types.shape}"
        )
    return types


def _check_length(owner: str, length: int, limit: int, fix: str) -> None:
    if length > limit:
        raise ValueError(f"[{owner}] expected at most {limit} tokens, got {length:,}; {fix}")

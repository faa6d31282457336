import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

import numpy as np

from plait import ops
from plait._base import Array, describe, real_number, whole_number
from plait.engine import Graph, Tensor
from plait.engine.internal import TensorLike, current_example, draw_key, graph_for
from plait.nn import AttentionMemory
from plait.nn.internal import shapes_only
from plait.pretrained._chat import Chat, check_variables, checked_messages
from plait.pretrained._decoder_network import Architecture, DecoderNetwork
from plait.pretrained._filling import Source, at_random, check_format, fill, float_matrices
from plait.pretrained._sampling import check_sampling, sample
from plait.pretrained._settings import ACTIVATIONS, DecoderSettings, checked_settings
from plait.pretrained._streaming import until, whole_characters
from plait.pretrained._tokenizer import Tokenizer, checked_text


class Decoder(DecoderNetwork):
    """A language model with its tokenizer, as `load` gives it. It takes one text, with no padding.

    Its parts are the tables `tokens` and `positions`, the list `layers`, a last `norm`, and a
    `head` unless `tokens` serves as that. `Decoder(lm.settings)` makes one like it, with random
    weights, for `plait.load` to fill.

    Args:
        weights: The format of its matrices, as for `load`.

    Attributes:
        max_tokens: The most tokens in one sequence, new ones included.
        vocabulary_size: How many scores it gives for each token.
        end_tokens: The ids with which it ends a text.
    """

    def __init__(self, settings: Mapping[str, Any], *, weights: str = "float32") -> None:
        check_format("Decoder", weights)
        self._build(checked_settings("Decoder", DecoderSettings, settings), at_random, weights)

    def _build(self, settings: DecoderSettings, source: Source, weights: str) -> Self:
        self._settings, self._tokenizer = settings, Tokenizer(settings.tokenizer)
        form = {key: tuple(v) if type(v) is list else v for key, v in settings.network.items()}
        form["activation"] = ACTIVATIONS[settings.network["activation"]]
        with shapes_only():
            super().__init__(Architecture(**form))  # type: ignore[arg-type]
        fill(self, source, weights, settings.float_matrices)
        self.max_tokens: int = settings.network["context"]
        self.vocabulary_size: int = settings.network["vocabulary"]
        self.end_tokens: tuple[int, ...] = tuple(settings.generation["end_tokens"])
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """All but its weights, as values that JSON can hold. `"tokenizer"` is a tokenizer.json."""
        return copy.deepcopy(self._settings._asdict()) | {"float_matrices": float_matrices(self)}

    def tokenize(self, text: str, *, special: bool = True) -> list[int]:
        """The ids of a text. The spelling of a special token gives that token.

        Args:
            special: Whether to add the tokens that the model puts around a text, if it has any.
                Pass `False` for a text that continues another.
        """
        tokenizer = self._tokenizer
        ids = tokenizer.ids(checked_text("tokenize", text))
        return tokenizer.before + ids + tokenizer.after if special else ids

    def tokenize_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> list[int]:
        """The ids of a conversation, by the model's chat template.

        The spelling of a special token in a message stays text, so a message cannot forge a turn.

        A variable that the template would ignore raises.

        Args:
            messages: Dicts with a `"role"` and a `"content"`.
            add_generation_prompt: Whether to end with the start of the assistant's answer.
            variables: Others that the template reads, such as `tools`.
        """
        templates = self._settings.chat_templates
        name = "tool_use" if variables.get("tools") and "tool_use" in templates else "default"
        if not templates.get(name):
            raise ValueError(
                "[tokenize_chat] expected a model with a chat template, got one with none; "
                "give it plain text, through tokenize"
            )
        check_variables(templates[name], variables)
        given = {"tools": None, "documents": None, **variables}
        given["messages"] = checked_messages(messages)
        given["add_generation_prompt"] = add_generation_prompt
        return Chat.of(self._tokenizer).ids(templates[name], self._settings.special_tokens, given)

    def decode(self, ids: TensorLike | Iterable[int], *, special: bool = True) -> str:
        """The text of some ids.

        Args:
            special: Whether to spell out the special tokens, or leave them out.
        """
        return self._tokenizer.text(list(self._spelled("decode", ids)), special)

    def decode_stream(
        self, tokens: Iterable[int], *, after: Sequence[int] = (), stop: str | Iterable[str] = ()
    ) -> Iterator[str]:
        """The text of tokens as they come, in pieces of whole characters, without special tokens.

        Args:
            after: The ids before them, on which a leading space may depend.
            stop: The text ends before the first of these strings, and no more tokens are taken.
        """
        decode = functools.partial(self._tokenizer.text, special=False)
        earlier = list(self._spelled("decode_stream", after))
        pieces = whole_characters(decode, self._spelled("decode_stream", tokens), earlier)
        return until(_stop_strings(stop), pieces)

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """The piece of the vocabulary that each id stands for."""
        return self._tokenizer.pieces(ids)

    def log_probs(
        self,
        ids: TensorLike,
        cache: AttentionMemory | None = None,
        *,
        start: int = 1,
        mask: Sequence[bool] | Array | None = None,
        temperature: float = 1.0,
    ) -> Tensor:
        """The log probability of each token but the first, given those before it.

        It holds the scores of only a few hundred tokens at a time, and so does its backward pass.

        Args:
            cache: Of the tokens before `ids`, from `step`. Many answers can share their prompt's.
            start: The position of the first token to score, such as the length of a prompt.
            mask: A bool for each of `ids`. Only those that have `True` are scored.
            temperature: Divides the scores, as in `sample`.
        """
        ids = self._checked("log_probs", ids, cache)
        temperature = real_number("log_probs", "a temperature", temperature, 1e-30)
        scored = _scored_positions(len(ids), start, mask)
        if not len(scored):
            return ops.zeros(0)
        # The last token that is scored, and all after it, need not go through the layers.
        states, _ = self._states("log_probs", ids[: scored[-1]], cache, every=True)
        rows = slice(scored[0] - 1, None) if mask is None else scored - 1
        return -self._losses(states[rows], ids[1 : scored[-1] + 1][rows], temperature)

    def generate(self, prompt: str | TensorLike, **options: Unpack["_Options"]) -> str:
        """The text that continues a prompt. It takes the options of `stream`."""
        return "".join(self.stream(prompt, **options))

    def stream(
        self,
        prompt: str | TensorLike,
        *,
        max_new_tokens: int | None = None,
        stop: str | Iterable[str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """The text that continues a prompt, piece by piece. An option left out is the model's own.

        It ends at one of `end_tokens`, at a stop string, or when the context is full.

        Args:
            prompt: Text, or ids such as those of `tokenize_chat`.
            stop: Strings that end the text, and are left out of it.
            temperature, top_k, top_p, min_p: As for `sample`. If none is given, the model's files
                say whether to sample or to take the best token.
            repetition_penalty: Lowers the score of each token that has occurred, by this factor.
            seed: Fixes the draws of this text alone.
        """
        ids, own = self._prompt(prompt), self._settings.generation
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        sampling: dict[str, Any] = {
            key: own[key] if value is None else value for key, value in given.items()
        }
        if not own["samples"] and all(value is None for value in given.values()):
            sampling["temperature"] = 0
        check_sampling("generate", **sampling)
        if seed is not None:
            sampling["rng"] = np.random.default_rng(whole_number("generate", "a seed", seed, 0))
        penalty = own["repetition_penalty"] if repetition_penalty is None else repetition_penalty
        penalty = real_number("generate", "a repetition_penalty", penalty, 1e-30)
        if max_new_tokens is None:
            longest = own["max_length"] or self.max_tokens
            if (max_new_tokens := own["max_new_tokens"] or longest - len(ids)) < 1:
                raise ValueError(
                    f"[generate] expected a prompt shorter than the model's max_length, {longest}, "
                    f"got {len(ids):,} tokens; pass max_new_tokens"
                )
        count = whole_number("generate", "max_new_tokens", max_new_tokens, least=0)
        tokens = self._new_tokens(ids, min(count, self.max_tokens - len(ids)), penalty, sampling)
        return self.decode_stream(tokens, after=ids, stop=own["stop"] if stop is None else stop)

    def _new_tokens(
        self, ids: list[int], count: int, penalty: float, sampling: dict[str, Any]
    ) -> Iterator[int]:
        # The graph is left before each `yield`, so that the reader's own work does not join it.
        graph = _graph_for_decoding()
        cache, occurred = None, np.zeros(self.vocabulary_size, bool)
        for _ in range(count):
            with graph:
                scores, cache = self.step(ids, cache)
                if penalty != 1:
                    occurred[ids] = True
                    lowered = ops.where(scores < 0, scores * penalty, scores / penalty)
                    scores = ops.where(occurred, lowered, scores)
                ids = [sample(scores, **sampling)]
            if ids[0] in self.end_tokens:
                return
            yield ids[0]

    def _prompt(self, prompt: Any) -> list[int]:
        if isinstance(prompt, list | tuple) and any(isinstance(x, str | Mapping) for x in prompt):
            raise TypeError(
                "[generate] expected one text or its ids, got a list of texts or of messages; "
                "pass lm.tokenize_chat(messages), or use plait.map for several prompts"
            )
        ids = (
            self.tokenize(prompt)
            if isinstance(prompt, str)
            else list(self._ids("generate", prompt))
        )
        if not 0 < len(ids) < self.max_tokens:
            raise ValueError(
                f"[generate] expected a prompt of 1 to {self.max_tokens - 1:,} tokens, "
                f"got {len(ids):,}"
            )
        return ids

    def _ids(self, owner: str, ids: Any) -> Iterator[int]:
        ids = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else ids
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise TypeError(f"[{owner}] expected a list of ids, got {describe(ids)}")
        count = self.vocabulary_size
        for given in ids:
            if not 0 <= (number := whole_number(owner, "an id", given)) < count:
                raise IndexError(f"[{owner}] expected an id from 0 to {count - 1}, got {number}")
            yield number

    def _spelled(self, owner: str, ids: Any) -> Iterator[int]:
        """A model's table may be padded with rows that stand for no text."""
        return (one for one in self._ids(owner, ids) if self._tokenizer.piece(one) is not None)


class _Options(TypedDict, total=False):
    max_new_tokens: int | None
    stop: str | Iterable[str] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None


def _scored_positions(length: int, start: int, mask: Sequence[bool] | Array | None) -> Array:
    if not 1 <= whole_number("log_probs", "a start", start) <= length:
        raise ValueError(f"[log_probs] expected a start from 1 to {length}, got {start}")
    if mask is None:
        return np.arange(start, length)
    chosen = np.asarray(mask)
    if chosen.shape != (length,) or not np.isin(chosen, (0, 1)).all():
        raise ValueError(
            f"[log_probs] expected a mask with a bool for each of {length} ids, "
            f"got {describe(mask)}"
        )
    if chosen[0] and start == 1:
        raise ValueError(
            "[log_probs] expected a mask that starts with False, since no token comes before the "
            "first, got True"
        )
    return start + np.flatnonzero(chosen[start:])


def _graph_for_decoding() -> contextlib.AbstractContextManager[Any]:
    """Text has no gradient, so a graph that keeps values for one is left out, unless it batches."""
    if (outer := graph_for()) is None:
        return Graph(grad=False)
    if current_example() or not outer._allows_gradients:
        return contextlib.nullcontext()
    return Graph(grad=False, seed=draw_key(outer), pool=outer._pool, precision=outer.precision)


def _stop_strings(stop: Any) -> list[str]:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(one, str) and one for one in stops):
        raise ValueError(f"[generate] expected stop strings that are not empty, got {stop!r}")
    return stops

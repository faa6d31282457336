"""All that describes a model but its weights, as plain values that JSON can hold."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from plait import ops
from plait.engine import Tensor


class Settings(NamedTuple):
    """An encoder's. Users and the tagger store these in files, so a new field needs a default."""

    tokenizer: str  # The text of a tokenizer.json.
    vocabulary: int
    width: int
    layers: int
    heads: int
    hidden: int
    positions: int
    first_position: int
    types: int  # Of token. DistilBERT has none.
    activation: str
    eps: float
    dropout: float
    attention_dropout: float

    # These are for `embed`.
    pooling: Sequence[str] = ("mean",)  # Their results are joined.
    # The steps after pooling: ["normalize"], or ["dense", inputs, outputs, has bias, activation].
    steps: Sequence[Sequence[str | int]] = ()
    embedding_width: int | None = None  # If given, the vector is cut to it.
    embedding_tokens: int | None = None
    prompt: str = ""
    lowercase: bool = False
    unsupported: str = ""  # What the model's files ask of `embed` that plait cannot do.
    prompts: Mapping[str, str] = {}  # By name. The default is `prompt`.
    pools_prompt: bool = True

    truncation_tokens: int | None = None
    truncation_side: str = "right"
    pair_types: bool = True  # Whether the second text of a pair gets types of its own.
    mask_token: str = ""
    distance_buckets: int = 0  # MPNet's, for the bias of its attention.
    rotary: Mapping[str, Any] | None = None  # ModernBERT's layers: see `RotaryLayer`.
    head: Mapping[str, Any] | None = None  # The fields of a `HeadSettings`.
    files: Mapping[str, str] = {}  # The text of its folder's small files, for `save`.
    float_matrices: Sequence[str] = ()  # Those of a narrow model that are not narrow, by name.


class DecoderSettings(NamedTuple):
    """Users store these in files, so a new field needs a default."""

    tokenizer: str
    network: Mapping[str, Any]  # The fields of an `Architecture`, with the activation by name.
    generation: Mapping[str, Any]
    chat_templates: Mapping[str, str]
    special_tokens: Mapping[str, str]  # Such as bos_token, for those templates.
    files: Mapping[str, str]
    float_matrices: Sequence[str] = ()


_Settings = TypeVar("_Settings", Settings, DecoderSettings)


def checked_settings(owner: str, kind: type[_Settings], given: Mapping[str, Any]) -> _Settings:
    try:
        return kind(**given)
    except TypeError as error:
        raise TypeError(
            f"[{owner}] expected another {owner.lower()}'s settings ({error}); "
            "plait.pretrained.load reads a model"
        ) from None


def gelu_by_tanh(x: Tensor) -> Tensor:
    return ops.gelu(x, approximate="tanh")


def _mean_weighted_by_position(states: Tensor, first: int) -> Tensor:
    places = range(first + 1, first + len(states) + 1)
    return [place / (len(places) * (places[0] + places[-1]) / 2) for place in places] @ states


# Both tables have the names that the models' files use.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": ops.gelu,
    "gelu_new": gelu_by_tanh,
    "gelu_pytorch_tanh": gelu_by_tanh,
    "relu": ops.relu,
    "silu": ops.silu,
    "swish": ops.silu,
    "tanh": ops.tanh,
}
# A pooling also gets the position of the first of its states.
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / math.sqrt(len(states)),
    "weightedmean": _mean_weighted_by_position,
    "lasttoken": lambda states, _: states[-1],
}

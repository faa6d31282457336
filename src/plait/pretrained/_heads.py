"""The heads of encoders: for a text, for each token, and for masked words."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from plait import nn
from plait._base import Array
from plait.engine import Tensor
from plait.nn.internal import constant
from plait.pretrained._encoder_layers import make_norm
from plait.pretrained._settings import ACTIVATIONS, POOLINGS, Settings


class HeadSettings(NamedTuple):
    """Users store these in files, so a new field needs a default."""

    kind: str  # "text", "tokens" or "masked".
    labels: Sequence[str]
    activation: str  # After a dense layer. With none, there is no such layer.
    norm: bool
    dropout: float
    tied: bool  # Whether the table of tokens is its output's matrix.
    pooling: str = "cls"
    dense_bias: bool = True
    bias: bool = True


class Head(nn.Module):
    """Scores from an encoder's states. Unless it is for a whole text, it scores each row."""

    def __init__(self, encoder: Settings, tokens: nn.Embedding) -> None:
        self.settings = own = HeadSettings(**(encoder.head or {}))
        width, outputs = encoder.width, len(own.labels) or encoder.vocabulary
        self.dense = nn.Linear(width, width, own.dense_bias) if own.activation else None
        self.norm = make_norm(encoder) if own.norm else None
        self.dropout = nn.Dropout(own.dropout)
        self.output = tokens if own.tied else nn.Linear(width, outputs, own.bias)
        self.bias = constant(outputs) if own.tied and own.bias else None

    def __call__(self, states: Tensor) -> Tensor:
        own = self.settings
        x = POOLINGS[own.pooling](states, 0) if own.kind == "text" else states
        if self.dense is not None:
            x = ACTIVATIONS[own.activation](self.dense(x))
        x = self.dropout(x if self.norm is None else self.norm(x))
        scores = x @ self.output.weight.T if own.tied else self.output(x)
        return scores if self.bias is None else scores + self.bias


class Entity(NamedTuple):
    """A labelled span of a text. Its `score` is the mean probability of its words' labels."""

    label: str
    text: str
    start: int
    end: int
    score: float


def find_entities(
    text: str, offsets: Sequence[tuple[int, int]], probabilities: Array, labels: Sequence[str]
) -> list[Entity]:
    words: list[tuple[int, int, Array]] = []
    for (start, end), row in zip(offsets, probabilities, strict=True):
        if words and start < end and _continues_word(text, words[-1][1], start):
            words[-1] = words[-1][0], end, words[-1][2]
        elif start < end:
            words.append((start, end, row))
    groups: list[tuple[str, list[tuple[int, int, float]]]] = []
    open_label = None
    for start, end, row in words:
        tagged = re.fullmatch("([BIESLU])-(.+)", label := labels[int(row.argmax())])
        place, label = tagged.groups() if tagged else ("I", label)
        if label != open_label or place in "BSU":
            groups.append((label, []))
        groups[-1][1].append((start, end, float(row.max())))
        open_label = label if place in "BI" else None
    entities = []
    for label, spans in groups:
        start, end, score = spans[0][0], spans[-1][1], sum(s[2] for s in spans) / len(spans)
        entities += [Entity(label, text[start:end], start, end, score)] * (label != "O")
    return entities


def _continues_word(text: str, last_end: int, start: int) -> bool:
    """In scripts that write no spaces, such as Chinese, each piece counts as a word."""
    return start < last_end or (
        start == last_end
        and all(
            unicodedata.category(one)[0] in "LMN" and unicodedata.east_asian_width(one) != "W"
            for one in text[start - 1 : start + 1]
        )
    )

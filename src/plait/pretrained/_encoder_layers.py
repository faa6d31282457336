"""The layers of the encoders whose network is not BERT's: MPNet and ModernBERT."""

import functools

import numpy as np

from plait import nn, ops
from plait._base import Array
from plait.engine import Tensor
from plait.pretrained._settings import ACTIVATIONS, Settings


def make_layers(settings: Settings) -> "list[nn.TransformerEncoderLayer | RotaryLayer]":
    if settings.rotary:
        return [RotaryLayer(settings, number) for number in range(settings.layers)]
    return [
        (BiasedLayer if settings.distance_buckets else nn.TransformerEncoderLayer)(
            settings.width,
            settings.heads,
            settings.hidden,
            dropout=settings.dropout,
            attention_dropout=settings.attention_dropout,
            activation=ACTIVATIONS[settings.activation],
            eps=settings.eps,
        )
        for _ in range(settings.layers)
    ]


def make_norm(settings: Settings) -> nn.LayerNorm:
    has_bias = not settings.rotary or settings.rotary["norm_bias"]
    return nn.LayerNorm(settings.width, settings.eps, bias=has_bias)


class BiasedLayer(nn.TransformerEncoderLayer):
    """MPNet's: BERT's layer, with a bias on the scores of its attention."""

    def __call__(self, x: Tensor, bias: Tensor) -> Tensor:  # type: ignore[override]
        own = self.attention
        parts = [part(x).reshape(len(x), len(bias), -1) for part in (own.query, own.key, own.value)]
        mixed = ops.attention(*parts, bias=bias, dropout=own.dropout).reshape(x.shape)
        x = self.attention_norm(x + ops.dropout(own.output(mixed), self.dropout))
        return self.feedforward_norm(x + self._feed_forward(x))


def distance_bias(table: nn.Embedding, length: int) -> Tensor:
    """MPNet's bias for each head, query and key, by the key's distance from the query."""
    places = np.arange(length)
    return table(_buckets(length)[places - places[:, None]]).transpose(2, 0, 1)


@functools.lru_cache(1024)
def _buckets(length: int) -> Array:
    """Of each distance, with the negative ones last. From 8 on, there are two to an octave."""
    distances = np.r_[0:length, 1 - length : 0]
    sizes = np.abs(distances)
    wide = np.minimum(2 + np.log2(np.maximum(sizes, 1) ** 2).astype(int), 15)
    buckets: Array = np.where(sizes < 8, sizes, wide) + 16 * (distances > 0)
    return buckets


class RotaryLayer(nn.Module):
    """ModernBERT's: norms first, rotary positions, perhaps a window, and a gated network."""

    def __init__(self, settings: Settings, number: int) -> None:
        own, width = settings.rotary or {}, settings.width
        self._heads, self._window = settings.heads, own["windows"][number]
        self._frequencies, scale = own["windowed" if self._window else "whole"]
        self._scale = scale**2 * (width // settings.heads) ** -0.5
        self.activation = ACTIVATIONS[settings.activation]
        self.attention_dropout, self.dropout = settings.attention_dropout, own["mlp_dropout"]
        # The first layer's input has just been normalised.
        self.attention_norm = make_norm(settings) if number else None
        self.qkv = nn.Linear(width, 3 * width, own["attention_bias"])
        self.output = nn.Linear(width, width, own["attention_bias"])
        self.feedforward_norm = make_norm(settings)
        self.expand = nn.Linear(width, 2 * settings.hidden, own["mlp_bias"])
        self.contract = nn.Linear(settings.hidden, width, own["mlp_bias"])

    def __call__(self, x: Tensor) -> Tensor:
        heads, rate = self._heads, self.attention_dropout
        rows = self.qkv(x if self.attention_norm is None else self.attention_norm(x))
        rows = rows.reshape(len(x), 3 * heads, -1)
        turned = ops.rotary(rows[:, : 2 * heads], frequencies=self._frequencies)
        parts = turned[:, :heads], turned[:, heads:], rows[:, 2 * heads :]
        mixed = ops.attention(*parts, window=self._window, scale=self._scale, dropout=rate)
        x = x + ops.dropout(self.output(mixed.reshape(x.shape)), rate)
        both = self.expand(self.feedforward_norm(x)).reshape(len(x), 2, -1)
        inner = self.activation(both[:, 0]) * both[:, 1]
        return x + self.contract(ops.dropout(inner, self.dropout))

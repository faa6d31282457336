"""The stack of layers that every family of decoders shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from plait import nn, ops
from plait.engine import Tensor, tensor
from plait.engine.internal import TensorLike, as_indices


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What tells one decoder's network from another's."""

    vocabulary: int
    context: int  # The most tokens in one sequence.
    width: int
    layers: int
    heads: int
    key_heads: int
    head_width: int
    hidden: int  # The width inside the feed-forward network.
    norm: Literal["layer", "rms"]
    eps: float
    activation: Callable[[Tensor], Tensor]
    gated: bool
    # Radians a position, for each rotary pair of a head. With none, positions are learned.
    frequencies: tuple[float, ...] = ()
    rotary_scale: float = 1.0  # Of the cosines and the sines.
    qkv_bias: bool = False
    output_bias: bool = False
    feedforward_bias: bool = False
    query_key_norm: bool = False
    windows: tuple[int | None, ...] = ()  # For each layer, if any layer has one.
    scales: tuple[float, ...] = ()  # Of each layer's scores, if not 1 / sqrt(head_width).
    tied: bool = False


class _RMSNorm(nn.LayerNorm):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)
        del self.bias

    def __call__(self, x: Any) -> Tensor:
        return x / ops.sqrt((x * x).mean(-1, keepdims=True) + self.eps) * self.weight


def _norm(form: Architecture, width: int) -> nn.LayerNorm:
    return (nn.LayerNorm if form.norm == "layer" else _RMSNorm)(width, form.eps)


class DecoderLayer(nn.Module):
    def __init__(self, form: Architecture) -> None:
        self.attention_norm = _norm(form, form.width)
        columns = (form.heads + 2 * form.key_heads) * form.head_width
        self.qkv = nn.Linear(form.width, columns, form.qkv_bias)
        self.query_norm = _norm(form, form.head_width) if form.query_key_norm else None
        self.key_norm = _norm(form, form.head_width) if form.query_key_norm else None
        self.output = nn.Linear(form.heads * form.head_width, form.width, form.output_bias)
        self.feedforward_norm = _norm(form, form.width)
        self.gate = (
            nn.Linear(form.width, form.hidden, form.feedforward_bias) if form.gated else None
        )
        self.expand = nn.Linear(form.width, form.hidden, form.feedforward_bias)
        self.contract = nn.Linear(form.hidden, form.width, form.feedforward_bias)


@dataclass(frozen=True)
class Cache:
    layers: list[tuple[Tensor, Tensor]]

    def __len__(self) -> int:
        return len(self.layers[0][0])


class DecoderNetwork(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        self._architecture = form = architecture
        self.tokens = nn.Embedding(form.vocabulary, form.width)
        self.positions = None if form.frequencies else nn.Embedding(form.context, form.width)
        self.layers = [DecoderLayer(form) for _ in range(form.layers)]
        self.norm = _norm(form, form.width)
        self.head = None if form.tied else nn.Linear(form.width, form.vocabulary, bias=False)

    def __call__(self, ids: TensorLike) -> Tensor:
        return self._scores(self._states("Decoder", ids, None)[0])

    def step(
        self, ids: TensorLike, cache: Cache | None = None, *, every: bool = False
    ) -> tuple[Tensor, Cache]:
        states, cache = self._states("step", ids, cache)
        return self._scores(states if every else states[-1]), cache

    def _scores(self, states: Tensor) -> Tensor:
        if self.head is not None:
            return self.head(states)
        table = self.tokens.weight
        return table @ states if states.ndim == 1 else ops.stack([table @ x for x in states])

    def _states(self, owner: str, ids: Any, cache: Cache | None) -> tuple[Tensor, Cache]:
        form, ids = self._architecture, as_indices(owner, ids)
        if ids.ndim != 1 or not ids.size:
            raise ValueError(f"[{owner}] expected a list of at least one id, got shape {ids.shape}")
        n, start = len(ids), 0 if cache is None else len(cache)
        if start + n > form.context:
            raise ValueError(f"[{owner}] expected at most {form.context} tokens, got {start + n}")
        x, places = self.tokens(ids), np.arange(start, start + n)
        if self.positions is not None:
            x = x + self.positions(places)
        angles = np.float32(places)[:, None, None] * np.float32(form.frequencies)
        cos, sin = (tensor(f(angles) * form.rotary_scale) for f in (np.cos, np.sin))

        def turned(x: Tensor) -> Tensor:
            a, b = x[..., : form.head_width // 2], x[..., form.head_width // 2 :]
            return ops.concat([a * cos - b * sin, b * cos + a * sin], -1) if angles.size else x

        kept, behind = [], places[:, None] - np.arange(start + n)
        of_head = np.arange(form.heads) // (form.heads // form.key_heads)
        for number, layer in enumerate(self.layers):
            rows = layer.qkv(layer.attention_norm(x)).reshape(n, -1, form.head_width)
            q, k = rows[:, : form.heads], rows[:, form.heads : -form.key_heads]
            v = rows[:, -form.key_heads :]
            if layer.query_norm and layer.key_norm:
                q, k = layer.query_norm(q), layer.key_norm(k)
            q, k = turned(q), turned(k)
            if cache is not None:
                k, v = (ops.concat([a, b]) for a, b in zip(cache.layers[number], (k, v)))
            kept.append((k, v))
            window = form.windows and form.windows[number] or form.context
            scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0)[of_head]
            scores = scores * (form.scales[number] if form.scales else form.head_width**-0.5)
            weights = ops.softmax(ops.where((behind >= 0) & (behind < window), scores, -np.inf))
            mixed = (weights @ v.transpose(1, 0, 2)[of_head]).transpose(1, 0, 2)
            x = x + layer.output(mixed.reshape(n, -1))
            h = layer.feedforward_norm(x)
            if layer.gate is None:
                x = x + layer.contract(form.activation(layer.expand(h)))
            else:
                x = x + layer.contract(form.activation(layer.gate(h)) * layer.expand(h))
        return self.norm(x), Cache(kept)

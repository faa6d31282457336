"""The tagger and the language model for JAX: padded to a few lengths, scanned, and compiled whole.

Each builder gives the examples, and a function that trains on a batch and returns its loss. As on
the other engines, Adam updates only those rows of the embedding table that a batch uses.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import corpora
import jax
import jax.numpy as jnp
import numpy as np
from corpora import BOUNDARY
from jax import Array

Model = tuple[list[Any], Callable[[list[Any]], float]]
Shapes = dict[str, tuple[int, ...]]
Weights = dict[str, Array]

EMBEDDING = 128
NO_LABEL = -1  # Marks padding, which adds nothing to the loss.


class Trained(NamedTuple):
    """Weights with Adam's two running means."""

    weight: Array
    mean: Array
    square: Array

    @classmethod
    def start(cls, values: np.ndarray) -> "Trained":
        weight = jnp.asarray(values, jnp.float32)
        return cls(weight, jnp.zeros_like(weight), jnp.zeros_like(weight))

    def after(self, gradient: Array, steps: Array) -> "Trained":
        mean, square = 0.9 * self.mean + 0.1 * gradient, 0.999 * self.square + 0.001 * gradient**2
        rate = 1e-3 * jnp.sqrt(1 - 0.999**steps) / (1 - 0.9**steps)
        return Trained(self.weight - rate * mean / (jnp.sqrt(square) + 1e-8), mean, square)


def _lstm_shapes(name: str, width: int) -> Shapes:
    gates = 4 * width
    return {f"{name}.x": (EMBEDDING, gates), f"{name}.h": (width, gates), f"{name}.b": (gates,)}


def _lstm(weights: Weights, name: str, inputs: Array) -> Array:
    def step(state: tuple[Array, Array], from_input: Array) -> tuple[tuple[Array, Array], Array]:
        gates = from_input + state[0] @ weights[f"{name}.h"]
        input_gate, forget_gate, output_gate, candidate = jnp.split(gates, 4, -1)
        cell = jax.nn.sigmoid(forget_gate + 1) * state[1]
        cell += jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
        output = jax.nn.sigmoid(output_gate) * jnp.tanh(cell)
        return (output, cell), output

    zero = jnp.zeros((inputs.shape[1], len(weights[f"{name}.h"])))
    return jax.lax.scan(step, (zero, zero), inputs @ weights[f"{name}.x"] + weights[f"{name}.b"])[1]


def _cross_entropy(scores: Array, labels: Array) -> Array:
    picked = jnp.take_along_axis(scores, labels[:, None], -1)[:, 0]
    return jnp.where(labels != NO_LABEL, jax.nn.logsumexp(scores, -1) - picked, 0).sum()


def _trainer(shapes: Shapes, vocabulary: int, loss: Callable[..., Array]) -> Callable[..., float]:
    """From `loss(weights, word vectors, *rest)`, makes `train(word ids, *rest)`."""
    normal = partial(np.random.default_rng(0).normal, 0, 0.05)
    dense = {name: Trained.start(normal(shape)) for name, shape in shapes.items()}
    table = Trained.start(normal((vocabulary + 1, EMBEDDING)))  # The last row is for padding.
    state = dense, table, jnp.float32(1)

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, rows: Array, places: Array, *rest: Array) -> tuple[Any, Array]:
        dense, table, steps = state
        used = Trained(*(part[rows] for part in table))
        differentiate = jax.value_and_grad(lambda w, used: loss(w, used[places], *rest), (0, 1))
        weights = {name: trained.weight for name, trained in dense.items()}
        value, (to_dense, to_rows) = differentiate(weights, used.weight)
        dense = {name: trained.after(to_dense[name], steps) for name, trained in dense.items()}
        table = jax.tree.map(lambda a, new: a.at[rows].set(new), table, used.after(to_rows, steps))
        return (dense, table, steps + 1), value

    def train(words: np.ndarray, *rest: np.ndarray) -> float:
        nonlocal state
        rows, places = np.unique(words, return_inverse=True)
        # The rows are padded too, since each new shape would be compiled again.
        rows = np.pad(rows, (0, min(words.size, 1024) - len(rows)), constant_values=vocabulary)
        places = places.reshape(words.shape).astype(np.int32)
        state, value = update(state, rows.astype(np.int32), places, *rest)
        return float(value)

    return train


def _padded(sequences: list[Sequence[int]], fill: int) -> np.ndarray:
    """Of shape (length, batch), with the length rounded up to a multiple of 8."""
    length = -(-max(map(len, sequences)) // 8) * 8
    return np.array([[*ids, *[fill] * (length - len(ids))] for ids in sequences], np.int32).T


def tagger(data: Path | None) -> Model:
    corpus = corpora.tagged(data)

    def loss(weights: Weights, inputs: Array, reversal: Array, labels: Array) -> Array:
        reverse = partial(jnp.take_along_axis, indices=reversal[..., None], axis=0)
        forward = _lstm(weights, "forward", inputs)
        backward = reverse(_lstm(weights, "backward", reverse(inputs)))
        states = jnp.concatenate([forward, backward], -1).reshape(-1, 100)
        scores = jnp.tanh(states @ weights["hidden"]) @ weights["output"]
        return _cross_entropy(scores, labels.ravel())

    shapes = _lstm_shapes("forward", 50) | _lstm_shapes("backward", 50)
    shapes |= {"hidden": (100, 32), "output": (32, corpus.tags)}
    train = _trainer(shapes, corpus.words, loss)

    def step(batch: list[list[corpora.Token]]) -> float:
        words = _padded([[word for word, _, _ in sentence] for sentence in batch], corpus.words)
        labels = _padded([[tag for _, _, tag in sentence] for sentence in batch], NO_LABEL)
        return train(words, _padded([range(len(sentence))[::-1] for sentence in batch], 0), labels)

    return corpus.examples, step


def lm(data: Path | None) -> Model:
    corpus = corpora.text(data)

    def loss(weights: Weights, inputs: Array, real: Array, labels: Array) -> Array:
        states = _lstm(weights, "lstm", inputs).reshape(-1, 256)[real]
        return _cross_entropy(states @ weights["output"] + weights["bias"], labels)

    shapes = _lstm_shapes("lstm", 256) | {"output": (256, corpus.words), "bias": (corpus.words,)}
    train = _trainer(shapes, corpus.words, loss)

    def step(batch: list[list[int]]) -> float:
        words = _padded([[BOUNDARY, *sentence] for sentence in batch], corpus.words)
        labels = _padded([[*sentence, BOUNDARY] for sentence in batch], NO_LABEL).ravel()
        real = np.flatnonzero(labels != NO_LABEL)  # Only real words reach the output layer.
        spare = 0, -len(real) % (8 if len(batch) == 1 else 64)
        labels = np.pad(labels[real], spare, constant_values=NO_LABEL)
        return train(words, np.pad(real, spare), labels)

    return corpus.examples, step


MODELS = {"tagger": tagger, "lm": lm}

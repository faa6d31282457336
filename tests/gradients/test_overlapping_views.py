"""One batch may read a tensor and shifted slices of it, whose gradients then share elements."""

import random

import numpy as np
import pytest
from closeness import assert_close

import plait
from plait import nn
from plait.engine._native import operation

affine, lstm_cell = operation("affine"), operation("lstm_cell")


def operations(width):
    """Each takes two matrices of one shape, whose rows have that width."""
    wide, square, norm = nn.Linear(width, 600), nn.Linear(width, width), nn.LayerNorm(width)
    other = nn.Linear(width, width)
    return {
        "product": lambda a, b: wide(a),
        "transposed product": lambda a, b: a @ square.weight.T,
        "merged products": lambda a, b: plait.concat([square(a), other(a)]),
        "product with a term": lambda a, b: affine(a, square.weight, b),
        "product of both": lambda a, b: a @ b.T,
        "elementwise": lambda a, b: plait.tanh(a * b + a),
        "broadcast": lambda a, b: a * b[0],
        "concat": lambda a, b: plait.concat([a, b], axis=1),
        "add_n": lambda a, b: plait.add_n([a, b, a]),
        "sum": lambda a, b: a.sum(axis=0),
        "cumsum": lambda a, b: plait.cumsum(a, axis=1),
        "take": lambda a, b: a[[0, 0]],
        "transpose": lambda a, b: a.T,
        "softmax": lambda a, b: plait.softmax(a),
        "layer norm": lambda a, b: norm(a),
        "attention": lambda a, b: plait.attention(a[None], b[None], a[None]),
        "state alone": lambda a, b: lstm_cell(a, 1.0, b.reshape(4, len(b), -1)[1])[0],
        "cell alone": lambda a, b: lstm_cell(a, 1.0, b.reshape(4, len(b), -1)[1])[1],
    }


def gradient(function, weights, seed, copied):
    """With `copied`, each slice is a node of its own, and nothing is batched."""
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    rows, width = weights.shape
    with plait.Graph(batching=not copied):
        whole = weights * np.ones(weights.shape, np.float32)

        def slice_of(count):
            start = draw.randrange((rows - count) * width + 1)
            view = whole.reshape(-1)[start : start + count * width].reshape(count, width)
            return view * 1 if copied else view

        counts = [rows, *(draw.randint(1, rows) for _ in range(3))]
        if seed % 2:
            draw.shuffle(counts)
        results = [function(slice_of(count), slice_of(count)) for count in counts]
        loss = plait.add_n([(y * numbers.normal(size=y.shape)).sum() for y in results])
        return plait.grad(loss)[weights].numpy()


@pytest.mark.parametrize("name", operations(4))
@pytest.mark.parametrize(("rows", "width"), [(2, 8), (3, 200), (12, 40), (40, 132)])
def test_the_gradient_is_that_of_separate_copies(name, rows, width):
    function = operations(width)[name]
    weights = plait.Parameter(np.random.default_rng(0).normal(0, 0.3, (rows, width)))
    for seed in range(4):
        shared, copied = (gradient(function, weights, seed, copied) for copied in (False, True))
        assert_close(shared, copied)

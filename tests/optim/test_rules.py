"""Each update rule against its equations in NumPy."""

import numpy as np
import pytest
from closeness import assert_close

import plait
from plait import optim

LR = 0.1


# Each takes the weights, the gradient, two arrays of state and the step, and changes them in place.
def sgd(w, g, m, v, t):
    w -= LR * g


def momentum(w, g, m, v, t):
    m[:] = 0.8 * m + g
    w -= LR * m


def adagrad(w, g, m, v, t):
    v += g**2
    w -= LR * g / (np.sqrt(v) + 0.01)


def rmsprop(w, g, m, v, t):
    v[:] = 0.9 * v + 0.1 * g**2
    w -= LR * g / (np.sqrt(v) + 0.01)


def adam(w, g, m, v, t):
    m[:], v[:] = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g**2
    w -= LR * m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.9**t)) + 0.01)


RULES = [
    (optim.SGD, {}, sgd),
    (optim.SGD, {"momentum": 0.8}, momentum),
    (optim.Adagrad, {"eps": 0.01}, adagrad),
    (optim.RMSProp, {"alpha": 0.9, "eps": 0.01}, rmsprop),
    (optim.Adam, {"betas": (0.8, 0.9), "eps": 0.01}, adam),
    (optim.AdamW, {"betas": (0.8, 0.9), "eps": 0.01}, adam),
]


@pytest.mark.parametrize(("kind", "settings", "rule"), RULES)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "options", [{"weight_decay": 0}, {"weight_decay": 0.3, "clip": 2, "hogwild": True}]
)
def test_five_steps(kind, settings, rule, sparse, options):
    numbers = np.random.default_rng(0)
    expected, state = numbers.normal(size=(6, 37)), np.zeros((2, 6, 37))
    table, decay = plait.Parameter(expected), options["weight_decay"]
    optimizer = kind([table], LR, **settings, **options)
    for step in range(1, 6):
        rows = numbers.permutation(6)[:2] if sparse else np.arange(6)
        slopes = numbers.normal(size=(len(rows), 37))
        with plait.Graph():
            optimizer.step(plait.grad(((table[rows] if sparse else table) * slopes).sum()) / 2)
        slopes *= min(0.5, options.get("clip", np.inf) / np.linalg.norm(slopes))
        for row, g in zip(rows, slopes, strict=True):
            if kind is optim.AdamW:
                expected[row] *= 1 - LR * decay
            else:
                g += decay * expected[row]
            rule(expected[row], g, *state[:, row], step)
        assert_close(table, expected)
    assert optimizer.steps == 5


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.RMSProp, optim.Adam])
def test_a_gradient_of_zero_moves_nothing(kind):
    w = plait.Parameter([1, 2])
    kind([w]).step(plait.Gradients({w: [0, 0]}))
    assert w.tolist() == [1, 2]

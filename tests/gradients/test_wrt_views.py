"""`wrt=` gives the gradient at a tensor alone, though a view shares its source's elements."""

import random

import numpy as np
import pytest
from closeness import assert_close

import plait
from plait import nn

VIEWS = [
    lambda x: x.reshape(-1),
    lambda x: x.reshape(x.shape),
    lambda x: x.reshape(1, -1),
    lambda x: x[len(x) // 2 :] if x.ndim else x[None],
    lambda x: x[0] if x.ndim else x[None],
]


@plait.compile
def mix(a, b):
    return plait.tanh(a).sum() * b.sum()


def program(seed, own, **options):
    """With `own`, each view is multiplied by 1, which makes it a node of its own."""
    draw, w = random.Random(seed), plait.Parameter(np.linspace(-1, 1, 6).reshape(3, 2))
    with plait.Graph(**options):
        tensors, terms = [w * 2, plait.tensor(np.ones((2, 2)))], []
        for _ in range(12):
            a, b, kind = draw.choice(tensors), draw.choice(tensors), draw.randrange(7)
            if kind < 3:
                view = draw.choice(VIEWS)(a)
                tensors.append(view * 1 if own else view)
            elif kind == 3:
                tensors.append(plait.tanh(a * b) if a.shape == b.shape else plait.sin(a * 2))
            else:
                terms.append(mix(a, b) if kind == 4 else a.sum() * draw.random())
            if draw.random() < 0.1:
                a.numpy()
        outputs = [*terms, *draw.sample(tensors[:1] + tensors[2:], 1)]
        found = plait.vjp(outputs, [np.ones(x.shape) for x in outputs], wrt=tensors)
    return [found[x].numpy() for x in (w, *tensors)]


@pytest.mark.parametrize("seed", range(60))
def test_a_view_has_the_gradient_that_a_copy_would_have(seed):
    for got, wanted in zip(program(seed, False), program(seed, True, passes=False), strict=True):
        assert_close(got, wanted)


def test_the_rows_that_a_recurrent_layer_reads():
    layer, w, found = nn.LSTM(2, 3), plait.Parameter(np.linspace(-1, 1, 8).reshape(4, 2)), []
    for scale in (lambda row: row), (lambda row: row * 1):
        with plait.Graph():
            matrix = w * 1
            rows = [scale(row) for row in matrix]
            outputs = layer(rows)[0]
            gradients = plait.grad(outputs[-1].sum() + matrix.sum(), wrt=rows)
        found.append([gradients[row].numpy() for row in rows])
    assert_close(*found)


def test_work_on_parameters_that_was_done_once_for_two_tensors_is_refused():
    w = plait.Parameter([1.0, 2.0])
    with plait.Graph():
        first = plait.exp(w)
        assert plait.grad(first.sum() * 3, wrt=[first])[first].tolist() == [3, 3]
        with pytest.raises(RuntimeError, match=r"x \* 1"):
            plait.grad(first.sum() + 10 * plait.exp(w).sum(), wrt=[first])


def test_a_constant_that_was_used_before_the_graph_is_refused():
    x, unused = plait.tensor([1.0, 2.0]), plait.tensor([1.0])
    part = x[:1]
    with plait.Graph():
        loss = (part * 2).sum() + x.sum()
        assert plait.grad(loss, wrt=[unused])[unused].tolist() == [0]
        for _ in range(2):
            with pytest.raises(ValueError, match="inside the graph"):
                plait.grad(loss, wrt=[x])

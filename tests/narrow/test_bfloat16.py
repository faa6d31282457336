"""`precision="bfloat16"`: products round their operands, and nothing else changes."""

from functools import partial

import numpy as np
import pytest

import plait
import plait.dynet as dy
from plait import nn, optim


def rounded(x):
    """The nearest numbers with eight significant bits, ties to even, as float64."""
    fraction, exponent = np.frexp(np.asarray(x, np.float32).astype(np.float64))
    return np.ldexp(np.rint(fraction * 256), exponent - 8)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=3e-6 * np.abs(wanted).max(initial=1))


@pytest.mark.parametrize(
    ("rows", "inner", "columns"),
    [(1, 1, 1), (1, 37, 5), (7, 16, 33), (50, 600, 70), (600, 9, 200), (3, 0, 4), (0, 3, 4)],
)
def test_a_layer_and_its_gradients_multiply_rounded_numbers(rows, inner, columns):
    x, w, b, dy_ = (
        normal(rows, inner),
        normal(inner, columns),
        normal(columns),
        normal(rows, columns),
    )
    parameters = [plait.Parameter(one) for one in (x, w, b)]
    with plait.Graph(precision="bfloat16"):
        y = parameters[0] @ parameters[1] + parameters[2]
        gradients = plait.grad((y * dy_).sum())
        assert_close(y.numpy(), rounded(x) @ rounded(w) + b)
    wanted = [rounded(dy_) @ rounded(w).T, rounded(x).T @ rounded(dy_), dy_.sum(0)]
    for parameter, gradient in zip(parameters, wanted, strict=True):
        assert_close(gradients[parameter], gradient)


@pytest.mark.parametrize(
    ("left", "right"), [((9,), (9,)), ((20, 9), (9,)), ((9,), (9, 20)), ((3, 5, 9), (3, 9, 4))]
)
def test_every_form_of_matmul_rounds(left, right):
    a, b = normal(*left), normal(*right, seed=1)
    with plait.Graph(precision="bfloat16"):
        assert_close((plait.tensor(a) @ b).numpy(), rounded(a) @ rounded(b))


def test_ties_go_to_even_and_special_values_survive():
    nan_in_low_bits = np.array(0x7F800001, np.uint32).view(np.float32)
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, np.inf, -np.inf, np.nan, 0], np.float32)
    values[-1] = nan_in_low_bits
    with plait.Graph(precision="bfloat16"):
        got = (plait.tensor(values[:, None]) @ np.ones((1, 2))).numpy()[:, 0]
    np.testing.assert_array_equal(got, [1, 1 + 2**-6, np.inf, -np.inf, np.nan, np.nan])


def test_graphs_of_both_precisions_share_weights_and_see_each_step():
    layer, x = nn.Linear(40, 24, bias=False), normal(50, 40)
    optimizer = optim.SGD(layer.parameters(), lr=0.01)
    for _ in range(3):
        weights = layer.weight.numpy().copy()
        for _ in range(3):  # Enough for both kinds of packed copy to be made.
            with plait.Graph():
                assert_close(layer(x).numpy(), x.astype(np.float64) @ weights)
            with plait.Graph(precision="bfloat16"):
                assert_close(layer(x).numpy(), rounded(x) @ rounded(weights))
        with plait.Graph(precision="bfloat16"):
            optimizer.step(plait.grad(layer(x).sum()))
    assert (rounded(layer.weight.numpy()) != layer.weight.numpy()).mean() > 0.9


def test_training_follows_float32():
    def losses(precision):
        plait.seed(0)
        lstm, head = nn.LSTM(8, 16), nn.Linear(16, 2)
        optimizer = optim.Adam([*lstm.parameters(), *head.parameters()], lr=0.02)
        examples = [normal(2 + seed % 5, 8, seed=seed) for seed in range(16)]
        for _ in range(25):
            with plait.Graph(precision=precision):
                loss = plait.add_n(
                    [plait.cross_entropy(head(lstm(x)[0][-1]), int(x[0, 0] > 0)) for x in examples]
                )
                yield loss.item()
                optimizer.step(plait.grad(loss))

    narrow, wide = list(losses("bfloat16")), list(losses("float32"))
    assert narrow != wide
    assert narrow[-1] < narrow[0] / 20
    np.testing.assert_allclose(narrow, wide, atol=0.05)


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("run", [plait.map, plait.imap])
def test_map_takes_a_precision(run, batch):
    weight, xs = plait.Parameter(normal(30, 20)), normal(11, 30)
    got = run(lambda x: (x @ weight).numpy(), xs, batch=batch, precision="bfloat16")
    assert_close(list(got), rounded(xs) @ rounded(weight.numpy()))


def test_a_batcher_takes_a_precision():
    weight, x = plait.Parameter(normal(30, 20)), normal(30)
    with plait.Batcher(lambda x: (x @ weight).numpy(), precision="bfloat16") as batcher:
        assert_close(batcher(x), rounded(x) @ rounded(weight.numpy()))


def test_the_dynet_layer_takes_a_precision_for_one_graph():
    w, x = normal(20, 30), normal(30)
    weight = dy.ParameterCollection().add_parameters(w.shape, init=w)
    dy.renew_cg(precision="bfloat16")
    y = weight * dy.inputTensor(x)
    assert_close(y.npvalue(), rounded(w) @ rounded(x))
    dy.sum_elems(y).backward()
    assert_close(weight.grad_as_array(), np.tile(rounded(x), (20, 1)))
    dy.renew_cg()
    assert_close((weight * dy.inputTensor(x)).npvalue(), w.astype(np.float64) @ x)
    with plait.Graph(precision="bfloat16"):
        dy.renew_cg()
        assert_close((weight * dy.inputTensor(x)).npvalue(), rounded(w) @ rounded(x))
    with plait.Graph(), pytest.raises(ValueError, match="precision, float32, got bfloat16"):
        dy.renew_cg(precision="bfloat16")


@pytest.mark.parametrize("precision", ["bf16", "float16", 16, np.float32])
def test_other_precisions_are_refused(precision):
    maps = [partial(plait.map, abs, []), partial(plait.imap, abs, []), partial(plait.Batcher, abs)]
    for start in (plait.Graph, dy.renew_cg, *maps):
        with pytest.raises(ValueError, match='expected precision "float32" or "bfloat16"'):
            start(precision=precision)


def test_asking_a_graph_for_int8_points_to_quantize():
    with pytest.raises(ValueError, match=r"use plait\.quantize"):
        plait.Graph(precision="int8")

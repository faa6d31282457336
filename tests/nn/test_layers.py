"""Each layer against its equations in NumPy."""

import numpy as np
import pytest
from closeness import assert_close
from layer_checks import randomised

import plait
from plait import nn
from plait.testing import check_gradients

INPUTS, WIDTH = 5, 19
XS = np.random.default_rng(0).normal(size=(4, INPUTS)).astype(np.float32)


@pytest.fixture(autouse=True)
def graph():
    with plait.Graph():
        yield


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm_step(cell, x, state):
    w, (h, c) = cell.state_dict(), state or np.zeros((2, WIDTH))
    i, f, o, u = np.split(x @ w["input_weight"] + h @ w["state_weight"] + w["bias"], 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(u)
    return sigmoid(o) * np.tanh(c), c


def gru_step(cell, x, state):
    w, h = cell.state_dict(), np.zeros(WIDTH) if state is None else state
    xr, xz, xn = np.split(x @ w["input_weight"] + w["input_bias"], 3, -1)
    hr, hz, hn = np.split(h @ w["state_weight"] + w["state_bias"], 3, -1)
    z = sigmoid(xz + hz)
    return (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * h


def tree_step(cell, x, children=()):
    w, states = cell.state_dict(), [h for h, _ in children]
    x = np.zeros(INPUTS) if x is None else x
    gates = x @ w["input_weight"] + w["bias"]
    if children:
        joined = np.concatenate(states) if cell.arity else sum(states)
        gates += joined @ w["child_weight"]
    i, o, u = np.split(gates, 3)
    c = sigmoid(i) * np.tanh(u)
    for k, (h, child_c) in enumerate(children):
        own = joined @ w[f"forget_weights.{k}"] if cell.arity else h @ w["forget_weights.0"]
        c += sigmoid(x @ w["forget_input_weight"] + own + w["forget_bias"]) * child_c
    return sigmoid(o) * np.tanh(c), c


@pytest.mark.parametrize("x", [XS[0], XS, XS.reshape(2, 2, -1)])
@pytest.mark.parametrize("bias", [True, False])
def test_linear(x, bias):
    layer = randomised(nn.Linear(INPUTS, WIDTH, bias))
    w = layer.state_dict()
    assert_close(layer(x), x @ w["weight"] + w.get("bias", 0))
    check_gradients(layer, x)


@pytest.mark.parametrize("index", [3, np.int32(3), [1, 1, 0], [[1], [2]], [], range(2)])
def test_embedding(index):
    layer = nn.Embedding(4, WIDTH)
    assert np.array_equal(layer(index), layer.weight.numpy()[np.array(index, int)])
    check_gradients(layer, index)


def test_layer_norm():
    layer = randomised(nn.LayerNorm(INPUTS, eps=0.1))
    normal = (XS - XS.mean(1, keepdims=True)) / np.sqrt(XS.var(1, keepdims=True) + 0.1)
    assert_close(layer(XS), normal * layer.weight.numpy() + layer.bias.numpy())
    check_gradients(layer, XS)


def test_layer_norm_without_a_bias():
    layer = randomised(nn.LayerNorm(INPUTS, eps=0, bias=False))
    assert len(layer.parameters()) == 1
    assert_close(layer(XS), (XS.T - XS.mean(1)).T / XS.std(1)[:, None] * layer.weight.numpy())
    check_gradients(layer, XS)


def test_rms_norm():
    layer = randomised(nn.RMSNorm(INPUTS, eps=0.1))
    assert_close(
        layer(XS), XS / np.sqrt((XS**2).mean(1, keepdims=True) + 0.1) * layer.weight.numpy()
    )
    check_gradients(layer, XS)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_is_one_node_and_gives_a_row_the_same_bits_in_any_batch(kind):
    layer, rows = randomised(kind(77)), np.random.default_rng(0).normal(size=(21, 77))
    alone = [layer(row).tolist() for row in rows]
    with plait.Graph() as graph:
        parts = [layer(plait.Parameter(part)) for part in (rows[:1], rows[1:12], rows[12:])]
        assert [row for part in parts for row in part.tolist()] == alone
    assert graph.stats().nodes == 3


@pytest.mark.parametrize(("kind", "step"), [(nn.LSTMCell, lstm_step), (nn.GRUCell, gru_step)])
@pytest.mark.parametrize("x", [XS[0], XS])
def test_cells(kind, step, x):
    cell = randomised(kind(INPUTS, WIDTH))
    assert_close(cell(-x, cell(x)), step(cell, -x, step(cell, x, None)))


@pytest.mark.parametrize(("kind", "step"), [(nn.LSTM, lstm_step), (nn.GRU, gru_step)])
@pytest.mark.parametrize("directions", [1, 2])
def test_stacked_sequences(kind, step, directions):
    layer = randomised(kind(INPUTS, WIDTH, layers=2, bidirectional=directions == 2))
    sequence, last, cells = XS, [], iter(layer.cells)
    for _ in range(2):
        halves = []
        for order in [1, -1][:directions]:
            cell, state = next(cells), None
            states = [state := step(cell, x, state) for x in sequence[::order]]
            halves.append([s[0] if kind is nn.LSTM else s for s in states[::order]])
            last.append(state)
        sequence = np.concatenate(halves, -1)
    for got, expected in zip(layer(XS), (sequence, last), strict=True):
        assert_close(got, expected)
    check_gradients(lambda xs: plait.stack(layer(xs)[0]), XS, directions=1)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_sequence_can_be_continued_and_can_be_empty(kind):
    layer = kind(INPUTS, WIDTH, layers=2)
    _, states = layer(list(XS[:2]))
    assert_close(layer(XS[2:], states)[0], layer(XS)[0][2:])
    assert layer([]) == ([], [None, None])


def test_dropout_between_layers_is_for_training_only():
    layer = nn.LSTM(INPUTS, WIDTH, layers=2, dropout=0.5)
    assert not np.array_equal(layer(XS)[0], layer(XS)[0])
    with plait.Graph(train=False):
        assert_close(layer(XS)[0], layer(XS)[0])


@pytest.mark.parametrize(("arity", "count"), [(None, 1), (None, 3), (1, 1), (2, 2)])
@pytest.mark.parametrize("x", [None, XS[3]])
def test_tree_lstm(arity, count, x):
    cell = randomised(nn.TreeLSTM(INPUTS, WIDTH, arity))

    def encode(leaves):
        return plait.stack(cell(x, [cell(leaf) for leaf in leaves]))

    assert_close(encode(XS[:count]), tree_step(cell, x, [tree_step(cell, x) for x in XS[:count]]))
    check_gradients(encode, XS[:count], directions=1)


def test_initial_weights_keep_the_scale_of_their_input():
    plait.seed(0)
    x = np.random.default_rng(0).normal(size=(50, 200))
    assert nn.Linear(200, 200)(x).numpy().std() == pytest.approx(1, abs=0.05)
    assert np.linalg.norm(nn.Embedding(1, 2000)(0).numpy()) == pytest.approx(1, abs=0.05)


def test_sequence_dropout_keeps_one_mask_for_each_call():
    layer, ones = nn.SequenceDropout(0.5), np.ones((3, 100))
    with plait.Graph(seed=0):
        matrix, vectors = layer(ones).numpy(), np.array(layer(list(ones)))
        assert layer([]) == []
    for dropped in matrix, vectors:
        assert (dropped == dropped[0]).all() and set(dropped[0]) == {0, 2}
    assert not np.array_equal(matrix, vectors)
    with plait.Graph(train=False):
        assert np.array_equal(layer(ones), ones)


def test_bilinear_scores_all_pairs_by_broadcasting():
    layer, a, b = nn.Bilinear(2, 3, 4), np.arange(10).reshape(5, 2), np.arange(18).reshape(6, 3)
    expected = np.einsum("xi,ioj,yj->xyo", a, layer.weight.numpy().reshape(2, 4, 3), b)
    assert np.allclose(layer(a[:, None], b), expected, atol=1e-3)
    with pytest.raises(ValueError, match=r"\[Bilinear\] expected last axes of 2 and 3"):
        layer(b, a)

"""Layers against float64, with inputs that are huge, tiny, offset, masked or very many."""

import numpy as np
import pytest
from accuracy import assert_accurate, normal, positive, torch
from closeness import assert_close

import plait
from plait import nn

F = torch.nn.functional


def with_weights(layer, **weights):
    vars(layer).update(weights)
    return layer


@pytest.mark.parametrize(
    "x",
    [
        pytest.param(normal(8, 300), id="ordinary"),
        pytest.param(normal(8, 300) * 1e-25, id="tiny"),
        pytest.param(normal(8, 300) * 1e17, id="huge"),
        pytest.param(normal(8, 300) + 1e3, id="offset 1e3"),
        pytest.param(normal(8, 300) + 1e6, id="offset 1e6"),
        pytest.param(np.full((8, 300), 1234.567), id="constant"),
        pytest.param(np.full((8, 300), 1.234567e12), id="huge and constant"),
        pytest.param(normal(1, 500_000) + 10, id="wide"),
        pytest.param(normal(20_000, 5), id="very many rows"),
        pytest.param(normal(0, 300), id="no rows"),
    ],
)
def test_layer_norms(x):
    width = x.shape[-1]
    assert_accurate(
        lambda x, w, b: with_weights(nn.LayerNorm(width), weight=w, bias=b)(x),
        lambda x, w, b: F.layer_norm(x, [width], w, b),
        [x, normal(width), normal(width, seed=1)],
    )
    assert_accurate(
        lambda x, w: with_weights(nn.RMSNorm(width), weight=w)(x),
        lambda x, w: F.rms_norm(x, [width], w, 1e-6),
        [x, normal(width)],
    )


@pytest.mark.parametrize("one_by_one", [False, True])
def test_the_gradients_of_a_linear_layer_over_very_many_rows(one_by_one):
    def linear(x, weight, bias):
        layer = with_weights(nn.Linear(4, 4), weight=weight, bias=bias)
        return plait.stack(map(layer, x)) if one_by_one else layer(x)

    inputs = [positive(100_000, 4), positive(4, 4), positive(4)]
    assert_accurate(linear, lambda x, weight, bias: x @ weight + bias, inputs)


def lstm_step(gates, cell):
    admit, forget, emit, candidate = gates.chunk(4, -1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return torch.cat([emit.sigmoid() * cell.tanh(), cell], -1)


def gru_step(gates, state):
    reset, update, candidate = gates.chunk(3, -1)
    candidate = (candidate + reset.sigmoid()).tanh()
    return torch.lerp(candidate, state, update.sigmoid())


def leaf_step(gates):
    admit, emit, candidate = gates.chunk(3, -1)
    cell = admit.sigmoid() * candidate.tanh()
    return torch.cat([emit.sigmoid() * cell.tanh(), cell], -1)


@pytest.mark.parametrize("size", [1e-20, 1, 30, 1e30])
def test_cells(size):
    """The weights pass the input on as the gates."""
    width, zeros = 300, plait.zeros
    lstm, gru, tree = nn.LSTMCell(1, width), nn.GRUCell(1, width), nn.TreeLSTM(1, width)
    lstm.state_weight, gru.state_weight = zeros((width, 4 * width)), zeros((width, 3 * width))
    gru.state_bias = plait.tensor(np.repeat([0.0, 0.0, 1.0], width))
    x, state = zeros(1), size * normal(width)
    assert_accurate(
        lambda gates, c: plait.concat(with_weights(lstm, bias=gates)(x, (zeros(width), c))),
        lstm_step,
        [size * normal(4 * width), state],
    )
    assert_accurate(
        lambda gates, h: with_weights(gru, input_bias=gates)(x, h),
        gru_step,
        [size * normal(3 * width), state],
    )
    assert_accurate(
        lambda gates: plait.concat(with_weights(tree, bias=gates)(x)),
        leaf_step,
        [size * normal(3 * width)],
    )


def plain_attention(width):
    layer = nn.MultiHeadAttention(width, 1)
    for projection in [layer.query, layer.key, layer.value, layer.output]:
        projection.weight.assign(np.eye(width))
    return layer


@pytest.mark.parametrize("size", [1e-15, 1, 100, 1e17])
def test_attention(size):
    def reference(queries, keys):
        scores = (queries @ keys.T / 2).masked_fill(torch.ones(6, 6).triu(1).bool(), -np.inf)
        return (scores.softmax(-1) @ keys).flatten()

    assert_accurate(
        lambda queries, keys: plait.concat(plain_attention(4)(queries, keys, causal=True)),
        reference,
        [size * positive(6, 4), -size * positive(6, 4, seed=1)],
    )


@pytest.mark.parametrize("offset", [0, 1e4, 1e6])
def test_a_crf_depends_only_on_the_gaps_between_scores(offset):
    """In eighths, so that adding the offset rounds nothing."""
    crf, scores = nn.CRF(5), np.round(normal(400, 5) * 8) / 8
    crf.load_state_dict({name: normal(*w.shape) / 4 for name, w in crf.state_dict().items()})
    with plait.Graph():
        path = crf.decode(scores).tolist()
        assert crf.decode(scores + offset).tolist() == path
        assert_close(crf.loss(scores + offset, path), crf.loss(scores, path).item())
        assert_close(crf.marginals(scores + offset), np.asarray(crf.marginals(scores)))


def test_a_crf_keeps_its_digits_along_a_long_sequence():
    """With no transitions the positions are independent, so the truth is a softmax of each."""
    crf, scores = nn.CRF(5), plait.Parameter(normal(5000, 5))
    exact, tags = torch.tensor(scores.numpy()).double().softmax(-1).numpy(), [0] * len(scores)
    with plait.Graph():
        loss = crf.loss(scores, tags)
        assert loss.item() == pytest.approx(-np.log(exact[:, 0]).sum(), rel=1e-6)
        assert_close(crf.marginals(scores), exact)
        assert_close(plait.grad(loss)[scores], exact - np.eye(5)[tags], 1e-4)

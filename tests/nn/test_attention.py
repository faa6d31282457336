import numpy as np
import pytest
from closeness import assert_close
from layer_checks import kernel_calls, randomised, vectors

import plait
from plait import nn
from plait.testing import check_gradients

WIDTH, HEADS = 6, 2
XS, OTHERS = vectors(4, WIDTH), vectors(5, 3, seed=1)


def attend(layer, inputs, memory, visible=True):
    """The outputs and the weights, a head and a query at a time."""
    w = layer.state_dict()

    def project(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    queries, keys, values = (
        project("query", inputs),
        project("key", memory),
        project("value", memory),
    )
    weights, mixed = np.zeros((HEADS, len(inputs), len(memory))), np.zeros(queries.shape)
    visible = np.broadcast_to(visible, weights.shape)
    for head, part in enumerate(np.split(np.arange(WIDTH), HEADS)):
        for row, query in enumerate(queries):
            shares = np.exp(keys[:, part] @ query[part] / np.sqrt(len(part))) * visible[head, row]
            weights[head, row] = shares / (shares.sum() or 1)
            mixed[row, part] = weights[head, row] @ values[:, part]
    return project("output", mixed), weights


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask_shape", [None, (5,), (4, 1), (4, 5), (HEADS, 4, 5)])
def test_against_numpy(mask_shape, causal):
    layer = randomised(nn.MultiHeadAttention(WIDTH, HEADS, memory_width=3))
    mask = mask_shape and np.random.default_rng(0).random(mask_shape) < 0.6
    visible = (True if mask is None else mask) & (np.tri(4, 5, 1, bool) | (not causal))
    outputs, weights = attend(layer, XS, OTHERS, visible)
    with plait.Graph():
        assert_close(layer(XS, OTHERS, mask=mask, causal=causal), outputs)
        assert_close(layer.weights(XS, OTHERS, mask=mask, causal=causal), weights)
    check_gradients(
        lambda *both: plait.stack(layer(*both, mask=mask, causal=causal)), XS, OTHERS, directions=1
    )


def test_decoding_a_step_at_a_time_equals_causal_self_attention():
    layer, memory, steps = randomised(nn.MultiHeadAttention(WIDTH, HEADS)), None, []
    with plait.Graph():
        for x in XS:
            memory = layer.remember([x], memory)
            steps += layer([x], memory, causal=True)
        assert len(memory) == len(XS)
        assert_close(steps, attend(layer, XS, XS, np.tri(4, dtype=bool))[0])
        assert_close(steps, layer(XS, causal=True))
        assert layer([]) == []


def test_dropout_is_for_training_only():
    layer = nn.MultiHeadAttention(WIDTH, HEADS, dropout=0.5)
    with plait.Graph(seed=0):
        assert not np.allclose(layer(XS), attend(layer, XS, XS)[0], atol=1e-3)
    with plait.Graph(train=False):
        assert_close(layer(XS), attend(layer, XS, XS)[0])


@pytest.mark.parametrize("kind", [nn.MultiHeadAttention, nn.TransformerEncoderLayer])
def test_examples_of_any_lengths_batch_whole(kind):
    layer = kind(WIDTH, HEADS)
    assert kernel_calls(layer, WIDTH, range(2, 32)) == kernel_calls(layer, WIDTH, [7])


@pytest.mark.parametrize("rate", [0, 0.3])
@pytest.mark.parametrize("masked", [False, True])
def test_the_primitive_equals_its_parts_on_long_and_short_examples(rate, masked):
    """Heads of 40 columns end in a part of a vector, and 150 positions outgrow one buffer."""
    layer = nn.MultiHeadAttention(120, 3, dropout=rate)
    examples = [plait.Parameter(vectors(n, 120, n)) for n in (1, 150, 13, 2, 70, 70)]

    def fused(x, mask):
        return plait.stack(layer(x, mask=mask))

    def in_parts(x, mask):
        values = layer.value(x).reshape(len(x), 3, -1).transpose(1, 0, 2)
        mixed = plait.dropout(layer.weights(x, mask=mask), rate) @ values
        return layer.output(mixed.transpose(1, 0, 2).reshape(len(x), -1))

    def run(attend):
        with plait.Graph(seed=0):
            masks = [vectors(len(x), len(x)) > 0 if masked else None for x in examples]
            outputs = plait.concat(list(map(attend, [x * 1 for x in examples], masks)))
            gradients = plait.vjp(outputs, vectors(*outputs.shape))
            return [outputs.numpy(), *(gradients[p] for p in [*examples, layer.key.weight])]

    for got, expected in zip(run(fused), run(in_parts), strict=True):
        np.testing.assert_allclose(got, expected, atol=5e-5)


@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layer_against_numpy(norm_first):
    layer = randomised(
        nn.TransformerEncoderLayer(WIDTH, HEADS, 9, activation=plait.tanh, norm_first=norm_first)
    )
    w = layer.state_dict()

    def feed_forward(x):
        hidden = np.tanh(x @ w["expand.weight"] + w["expand.bias"])
        return hidden @ w["contract.weight"] + w["contract.bias"]

    def norm(name, x):
        standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return standard * w[f"{name}_norm.weight"] + w[f"{name}_norm.bias"]

    x = XS
    halves = {"attention": lambda x: attend(layer.attention, x, x)[0], "feedforward": feed_forward}
    for name, half in halves.items():
        x = x + half(norm(name, x)) if norm_first else norm(name, x + half(x))
    assert_close(layer(XS), x)
    assert_close(layer(list(XS)), x)
    assert layer([]).shape == (0, WIDTH)
    check_gradients(lambda x: layer(x, causal=True), XS, directions=1)


def test_queries_keys_and_values_are_one_product_at_any_lengths():
    layer = nn.MultiHeadAttention(WIDTH, HEADS)
    with plait.profile() as report:
        kernel_calls(lambda xs: layer(xs, causal=True), WIDTH, list(range(1, 21)))
    assert sum(row.calls for row in report.rows() if row.name == "affine forward") == 2


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda layer: nn.MultiHeadAttention(6, 4), "a width that 4 heads divide"),
        (lambda layer: nn.TransformerEncoderLayer(6, 4), "a width that 4 heads divide"),
        (lambda layer: layer(XS[0]), "one example"),
        (lambda layer: layer(XS, OTHERS), r"vectors of shape \(6,\), got \(3,\)"),
        (lambda layer: layer(XS, []), "at least one vector"),
        (lambda layer: layer(XS, XS[:2], causal=True), "a key for each of 4 causal queries"),
        (lambda layer: layer(XS, mask=np.ones(4)), "a mask of bools"),
        (lambda layer: layer(XS, mask=[True] * 3), r"a mask that broadcasts to .* \(2, 4, 4\)"),
        (
            lambda layer: layer(XS, nn.MultiHeadAttention(6, 2).remember(XS)),
            "this layer.s or model.s own cache",
        ),
    ],
)
def test_mistakes(call, complaint):
    with pytest.raises((TypeError, ValueError), match=rf"Attention\] expected {complaint}"):
        call(nn.MultiHeadAttention(WIDTH, HEADS))

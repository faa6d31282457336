"""Layers and losses that PyTorch has too, in value and gradient."""

import numpy as np
import pytest
from accuracy import assert_accurate, normal, positive, torch

import plait
from plait import nn

F = torch.nn.functional


def with_weights(layer, convert):
    """The layer as a function of its inputs, a weight in PyTorch's layout, and a bias."""

    def call(*arguments):
        *inputs, weight, layer.bias = arguments
        layer.weight = convert(weight)
        return layer(*inputs)

    return call


@pytest.mark.parametrize(
    ("window", "settings"),
    [
        ((3, 3), {"padding": "same"}),
        ((1, 1), {"padding": "valid"}),
        ((2, 5), {"padding": (1, 3), "stride": (2, 3)}),
        ((3, 2), {"padding": 0, "dilation": (3, 2)}),
    ],
)
def test_conv2d(window, settings):
    layer = nn.Conv2d(3, 4, window, **settings)
    assert_accurate(
        with_weights(layer, lambda weight: weight.transpose(2, 3, 1, 0).reshape(-1, 4)),
        lambda x, *weights: F.conv2d(x.permute(2, 0, 1), *weights, **settings).permute(1, 2, 0),
        [normal(7, 9, 3), normal(4, 3, *window), normal(4)],
    )


@pytest.mark.parametrize(("window", "stride"), [(2, None), ((3, 2), 1)])
def test_max_pool2d(window, stride):
    assert_accurate(
        nn.MaxPool2d(window, stride=stride),
        lambda x: F.max_pool2d(x.permute(2, 0, 1), window, stride).permute(1, 2, 0),
        [normal(7, 9, 3)],
    )


@pytest.mark.parametrize("rows", [(), (0,), (6,), (2, 3)])
def test_bilinear(rows):
    ours = with_weights(nn.Bilinear(5, 7, 4), lambda w: w.transpose(1, 0, 2).reshape(5, -1))
    inputs = [normal(*rows, 5), normal(*rows, 7), normal(4, 5, 7), normal(4)]
    assert_accurate(ours, F.bilinear, inputs)


@pytest.mark.parametrize("scale", [1, 1e4])
@pytest.mark.parametrize("smoothing", [0, 0.1, 1])
def test_cross_entropy(smoothing, scale):
    scores, labels = scale * normal(4, 9), [8, -100, 0, 3]
    assert_accurate(
        lambda x: plait.cross_entropy(x, labels, label_smoothing=smoothing, ignore_index=-100),
        lambda x: F.cross_entropy(
            x, torch.tensor(labels), label_smoothing=smoothing, reduction="none"
        ),
        [scores],
    )
    targets = positive(4, 9)
    assert_accurate(
        lambda x, t: plait.cross_entropy(x, t, label_smoothing=smoothing),
        lambda x, t: F.cross_entropy(x, t, label_smoothing=smoothing, reduction="none"),
        [scores, targets / targets.sum(1, keepdims=True)],
    )


@pytest.mark.parametrize("scale", [1, 1e4])
def test_binary_cross_entropy(scale):
    assert_accurate(
        plait.binary_cross_entropy,
        lambda x, t: F.binary_cross_entropy_with_logits(x, t, reduction="none"),
        [scale * normal(50), np.clip(normal(50, seed=1), 0, 1)],
    )

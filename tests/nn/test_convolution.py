import numpy as np
import pytest
from closeness import assert_close
from layer_checks import kernel_calls, randomised, vectors

import plait
from plait import nn
from plait.testing import check_gradients

INPUTS, OUTPUTS = 2, 3
XS = vectors(8, INPUTS)


@pytest.mark.parametrize(
    ("window", "settings", "margins"),
    [
        (1, {}, (0, 0)),
        (3, {}, (1, 1)),
        (4, {"bias": False}, (1, 2)),
        (11, {}, (5, 5)),
        (3, {"stride": 3}, (1, 1)),
        (3, {"dilation": 2, "padding": "causal"}, (4, 0)),
        (2, {"dilation": 3, "stride": 2, "padding": "valid"}, (0, 0)),
        (2, {"padding": 3}, (3, 3)),
    ],
)
def test_against_numpy(window, settings, margins):
    layer = randomised(nn.Conv1d(INPUTS, OUTPUTS, window, **settings))
    w, dilation = layer.state_dict(), settings.get("dilation", 1)
    taps = np.zeros(((window - 1) * dilation + 1, INPUTS, OUTPUTS))
    taps[::dilation] = w["weight"].reshape(window, INPUTS, OUTPUTS)
    channels = [
        sum(np.correlate(np.pad(XS[:, i], margins), taps[:, i, o]) for i in range(INPUTS))
        for o in range(OUTPUTS)
    ]
    with plait.Graph():
        expected = np.transpose(channels)[:: settings.get("stride", 1)] + w.get("bias", 0)
        assert_close(layer(XS), expected)
        assert layer([]) == []
    check_gradients(lambda xs: plait.stack(layer(xs)), XS, directions=1)


def test_examples_of_any_length_batch():
    # The lookups, the windows and the product.
    assert kernel_calls(nn.Conv1d(INPUTS, OUTPUTS, 3), INPUTS, list(range(1, 21))) == 3


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: nn.Conv1d(2, 2, 0), "window of at least 1"),
        (lambda: nn.Conv1d(2, 2, 3, padding="full"), 'padding "same"'),
        (lambda: nn.Conv1d(2, 2, 3, padding=-1), "a padding of at least 0"),
        (lambda: nn.Conv1d(2, 2, 9, padding="valid")(XS), "at least 9 positions, got 8"),
        (lambda: nn.Conv1d(2, 2, 3)(XS.T), r"vectors of shape \(2,\), got \(8,\)"),
    ],
)
def test_mistakes(call, complaint):
    with pytest.raises(ValueError, match=rf"\[Conv1d\] expected {complaint}"):
        call()


def test_images_of_any_size_batch():
    layer, pool = nn.Conv2d(2, 3, 3), nn.MaxPool2d(2)
    with plait.Graph() as graph:
        images = [pool(layer(np.ones((size, 20 - size, 2)))) for size in range(4, 12)]
        assert images[-1].numpy().shape == (5, 4, 3)
    # Padding each axis, the windows, the product, and the pool's windows and maxima.
    assert graph.stats().kernel_calls == 5


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: nn.Conv2d(2, 2, (3, 3, 3)), "one window or a pair"),
        (lambda: nn.Conv2d(3, 2, 3)(np.ones((3, 8, 8))), "channels last"),
        (lambda: nn.Conv2d(1, 2, 3, padding=0)(np.ones((2, 8, 1))), "at least 3 by 3 pixels"),
        (lambda: nn.MaxPool2d(2)(np.ones((8, 8))), "an image"),
    ],
)
def test_mistakes_with_images(call, complaint):
    with pytest.raises(ValueError, match=rf"2d\] expected .*{complaint}"):
        call()


@pytest.mark.parametrize("settings", [{}, {"stride": 2, "dilation": 3, "padding": "causal"}])
def test_a_long_matrix_gives_what_a_list_of_its_rows_does(settings):
    layer = nn.Conv1d(3, 2, 4, **settings)
    rows = plait.Parameter(np.random.default_rng(0).normal(size=(41, 3)))
    found = []
    for form in (lambda x: x, list):
        with plait.Graph():
            outputs = plait.stack(layer(form(rows * 1)))
            gradients = plait.grad((outputs * outputs).sum())
            found.append([outputs.numpy(), gradients[rows], gradients[layer.weight]])
    for from_matrix, from_list in zip(*found, strict=True):
        np.testing.assert_allclose(from_matrix, from_list, 1e-5, 1e-5)

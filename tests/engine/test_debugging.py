import inspect

import numpy as np
import pytest

import plait
from plait import nn


def next_line():
    return rf"test_debugging.py:{inspect.currentframe().f_back.f_lineno + 1}\b"


def test_a_nan_names_its_operation_and_line():
    x = plait.Parameter([1.0, -1.0])
    with plait.Graph(check_finite=True), pytest.raises(FloatingPointError) as caught:
        line = next_line()
        plait.tanh(plait.log(x * 2) + 1)
    caught.match(rf"NaN from log, recorded at .*{line}: plait.tanh\(plait.log")


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize(
    ("function", "found"),
    [
        (lambda x: plait.exp(x + 100), "infinity from exp"),
        (lambda x: plait.log(x), "minus infinity from log"),
        (lambda x: x * plait.tensor([np.nan, 1]), "NaN in an input or a parameter of multiply"),
        (lambda x: x + np.inf, "infinity in an input or a parameter of add"),
        (lambda x: (x - np.inf) * 0, "NaN from multiply"),
        (lambda x: (x + 0).var(ddof=2), "infinity from divide, .* inside Tensor.var"),
        (plait.compile(lambda x: plait.tanh(1 / x)), "infinity from divide"),
    ],
)
def test_what_is_found(function, found, grad):
    with plait.Graph(check_finite=True, grad=grad), pytest.raises(FloatingPointError, match=found):
        function(plait.Parameter([0.0, 1.0]))


def test_a_bad_row_of_a_table_is_found():
    table = nn.Embedding(2, 1)
    table.weight.assign([[0], [np.nan]])
    with plait.Graph(check_finite=True):
        table(0)
        with pytest.raises(FloatingPointError, match="NaN in an input or a parameter of take"):
            table(1)


def test_a_bad_gradient_names_the_line_that_recorded_it():
    x = plait.Parameter([0.0, 1.0])
    with plait.Graph(check_finite=True):
        fine = plait.sqrt(x + 1)
        line = next_line()
        bad = plait.sqrt(x + 0)
        also_fine = plait.sqrt(x + 2)
        with pytest.raises(FloatingPointError, match=f"backward pass of sqrt, .*{line}"):
            plait.grad((fine + bad + also_fine).sum())
        assert np.allclose(plait.grad(fine.sum())[x], [0.5, 0.5**1.5])


def test_an_overflow_in_a_weight_gradient_is_found():
    weight = plait.Parameter(np.zeros((2, 2)))
    with plait.Graph(check_finite=True), pytest.raises(FloatingPointError, match="pass of matmul"):
        plait.grad((plait.tensor([1e30, 1]) @ weight).sum() * 1e30)


def test_a_sound_model_with_masks_passes_and_has_the_same_gradients():
    model = nn.Module()
    model.embed, model.lstm = nn.Embedding(5, 4), nn.LSTM(4, 4, bidirectional=True)
    model.attend, model.crf = nn.MultiHeadAttention(8, 2), nn.CRF(8, lambda a, b: a != b)

    def gradients(**options):
        with plait.Graph(seed=0, **options):
            states = model.attend(model.lstm(model.embed([1, 2, 4]))[0], causal=True)
            scores = plait.where(np.arange(8) < 6, plait.dropout(plait.stack(states)), -np.inf)
            loss = model.crf.loss(scores, [0, 1, 0]) - plait.log_softmax(scores)[0, 0]
            return plait.grad(loss + plait.cross_entropy(scores[1], 2, label_smoothing=0.1))

    plain, checked = gradients(), gradients(check_finite=True)
    for parameter in model.parameters():
        assert np.allclose(checked[parameter], plain[parameter], atol=1e-5)


@pytest.mark.parametrize(
    "safe",
    [
        lambda x: plait.norm(x),
        lambda x: plait.norm(x, 3, axis=1),
        lambda x: plait.std(x, axis=1),
        lambda x: plait.cross_entropy(x + np.array([-np.inf, 0]), [-1, -1], ignore_index=-1),
    ],
)
def test_what_is_safe_at_zero_or_ignored_raises_no_alarm(safe):
    x = plait.Parameter(np.zeros((2, 2)))
    with plait.Graph(check_finite=True):
        loss = safe(x).sum()
        assert loss.item() == 0 and not plait.grad(loss)[x].any()

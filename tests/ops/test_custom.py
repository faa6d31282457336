import pickle

import numpy as np
import pytest

import plait
from plait.testing import check_gradients


def scaled(x, by=1):
    return x * by


def scaled_backward(gradient, output, x, by=1):
    return gradient * by


def test_it_sees_a_whole_batch_each_way():
    shapes = []

    def forward(x):
        shapes.append(x.shape)
        return x**2

    def backward(gradient, output, x):
        shapes.append(gradient.shape)
        return 2 * x * gradient

    square, w = plait.custom_op(forward, backward, shape=lambda shape: shape), plait.Parameter([1])
    with plait.Graph():
        loss = plait.add_n([square(w * n) for n in range(5)]).sum()
        assert plait.grad(loss)[w].item() == 2 * loss.item() == 60
    assert shapes == [(5, 1), (5, 1)]


def test_several_inputs_and_integer_ones():
    def backward(gradient, output, x, index, weight):
        picked = np.arange(x.shape[1]) == index[:, None]
        return picked * (gradient * weight)[:, None], None, gradient * x[picked]

    pick = plait.custom_op(lambda x, index, weight: x[range(len(x)), index] * weight, backward)
    assert pick([1.0, 2.0, 3.0], 2, 10.0).item() == 30
    check_gradients(lambda x, w: pick(x, 1, w) * pick(x, 2, w), np.arange(3.0), np.array(2.0))


def test_it_can_give_integers():
    order = plait.custom_op(lambda x: np.argsort(x, -1))
    with plait.Graph():
        x = plait.tensor([3.0, 1.0, 2.0])
        assert x[order(x)].tolist() == [1, 2, 3]


def test_settings_keep_calls_apart():
    scale = plait.custom_op(scaled, scaled_backward)
    with plait.Graph():
        results = [scale(2, by=by) for by in (1, 3, 1.0)]
    assert [(x.item(), x.dtype.kind) for x in results] == [(2, "i"), (6, "i"), (2, "f")]
    check_gradients(lambda x: scale(x, by=3), np.ones(2))
    with pytest.raises(TypeError, match=r"\[scaled\] expected by to be hashable, got list"):
        scale(1, by=[2])


def test_without_backward_the_gradient_must_be_cut_by_hand():
    w, rint = plait.Parameter([1.5]), plait.custom_op(np.rint)
    with plait.Graph():
        with pytest.raises(RuntimeError, match=r"\[rint\].*backward.*stop_gradient"):
            plait.grad((rint(w) * w).sum())
        for rounded in rint(plait.stop_gradient(w)), plait.stop_gradient(rint(w)), rint([1.5]):
            assert plait.grad((rounded * w).sum())[w].tolist() == [2]


def test_changing_its_inputs_in_place_does_no_harm():
    double = plait.custom_op(lambda x: np.multiply(x, 2, out=x))
    with plait.Graph():
        x = plait.ones(2) * 1
        assert (double(x) + x).tolist() == [3, 3]


def test_an_exception_spoils_only_what_depends_on_it():
    def checked(x):
        if (x < 0).any():
            raise LookupError("negative")
        return x

    check = plait.custom_op(checked)
    with plait.Graph():
        good, bad = check(1.0) + 1, check(-1.0) + 1
        assert good.item() == 2
        with pytest.raises(LookupError, match="negative"):
            bad.item()
        assert (good + 1).item() == 3


@pytest.mark.parametrize(
    ("forward", "backward", "shape", "message"),
    [
        (np.sum, None, None, "expected forward to keep the batch as its first axis"),
        (scaled, None, lambda shape: (5,), r"of shape \(1, 5\), the batch first, got \(1, 2\)"),
        (lambda x: None, None, None, "expected a tensor, an array or a number, got None"),
        (scaled, lambda g, y, x: g[:, :1], None, r"expected a gradient of shape \(1, 2\)"),
        (scaled, lambda g, y, x: (g, g), None, "expected backward to give 1 gradients"),
    ],
)
def test_wrong_results_are_named(forward, backward, shape, message):
    operation = plait.custom_op(forward, backward, shape=shape, name="mine")
    with plait.Graph(), pytest.raises((TypeError, ValueError), match=rf"^\[mine\].*{message}"):
        plait.grad(operation(plait.Parameter([1, 2])).sum())


def test_using_its_own_graph_raises():
    with plait.Graph():
        x = plait.ones(2) * 1
        y = plait.custom_op(lambda array: array + x.numpy(), shape=lambda shape: shape)(x)
        with pytest.raises(RuntimeError, match="the graph is being evaluated"):
            y.numpy()


def test_it_pickles():
    scale = pickle.loads(pickle.dumps(plait.custom_op(scaled, scaled_backward)))
    check_gradients(lambda x: scale(x, by=2), np.ones(2))

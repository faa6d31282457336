import numpy as np
import pytest

import plait
from plait import nn
from plait.testing import ArrayExecutor, check_gradients

X = np.linspace(0.5, 2, 12).reshape(3, 4)


@pytest.mark.parametrize(
    "slope",
    [
        lambda x: 3.05 * x**2,
        lambda x: -3 * x**2,
        lambda x: 3 * x[:, ::-1] ** 2,
        lambda x: np.where(x == x.max(), 0, 3 * x**2),
        lambda x: 0 * x,
        lambda x: x * np.nan,
        lambda x: np.where(x == x.max(), np.inf, 3 * x**2),
    ],
)
def test_a_wrong_gradient_fails(slope):
    cube = plait.custom_op(lambda x: x**3, lambda gradient, output, x: slope(x) * gradient)
    with pytest.raises(AssertionError, match=r"expected a slope of .* input 1 of shape \(3, 4\)"):
        check_gradients(lambda a, b: a + cube(b), X, X)


def test_a_missing_gradient_fails():
    with pytest.raises(AssertionError):
        check_gradients(plait.custom_op(np.sin, lambda *_: [None]), X)


def test_it_checks_a_model_on_a_ragged_example_and_changes_no_weight():
    embed = nn.Embedding(4, 3)
    before = embed.weight.numpy().copy()

    def encode(tree):
        return embed(tree) if isinstance(tree, int) else plait.tanh(sum(map(encode, tree)))

    check_gradients(encode, [1, [2, [3, 1]]])
    assert np.array_equal(embed.weight, before)


def test_it_refuses_to_pass_with_nothing_to_check():
    with pytest.raises(ValueError, match="got neither"):
        check_gradients(plait.tanh, [1, 2])
    with pytest.raises(TypeError, match="expected a float32 tensor"):
        check_gradients(plait.argmax, X)


def test_the_array_executor_leaves_the_core_idle_and_knows_its_own_graph():
    with plait.Graph() as graph:
        y = plait.tanh(X)
    executor = ArrayExecutor(graph)
    assert np.allclose(executor.value(y), np.tanh(X))
    assert graph.stats().nodes == 0
    with pytest.raises(ValueError, match="already recorded"):
        executor.value(y + 1)

import numpy as np
import pytest

import plait
from plait import nn
from plait.testing import ArrayExecutor


def draws(read=False, **options):
    with plait.Graph(**options):
        found = []
        for _ in range(3):
            found += [plait.uniform(20), plait.dropout(plait.ones(20))]
            if read:
                found[-1].numpy()
    return np.array(found)


def test_draws_depend_on_the_seed_and_on_nothing_else():
    first = draws(seed=1)
    assert len(np.unique(first, axis=0)) == len(first)
    assert not np.array_equal(draws(seed=2), first)
    for options in [{}, {"batching": False}, {"read": True}, {"grad": False, "train": True}]:
        assert np.array_equal(draws(seed=1, **options), first)


def test_a_graph_without_gradients_has_no_dropout_unless_it_is_asked_for():
    assert (draws(grad=False)[1::2] == 1).all()


def test_seed_fixes_weights_and_each_later_graph():
    def run():
        plait.seed(7)
        return nn.Linear(3, 3).weight.numpy(), draws(), draws(), plait.uniform(5).numpy()

    first, second = run(), run()
    assert all(map(np.array_equal, first, second))
    assert not np.array_equal(first[1], first[2])


def test_interleaving_two_graphs_changes_neither():
    graphs, found = [plait.Graph(seed=1), plait.Graph(seed=1)], []
    for graph in graphs * 2:
        with graph:
            found.append(plait.uniform().item())
    assert found[0] == found[1] != found[2] == found[3]


def test_uniform_is_uniform_and_its_draws_are_unrelated():
    with plait.Graph(seed=0):
        a, b = (plait.uniform(100_000).numpy() for _ in range(2))
    assert 0 <= a.min() < a.max() < 1
    assert np.histogram(a, 10, (0, 1))[0] == pytest.approx([10_000] * 10, rel=0.04)
    assert np.abs(np.corrcoef([a[1:], a[:-1], b[1:]]) - np.eye(3)).max() < 0.015


def test_dropout_keeps_the_mean_and_its_gradient_has_the_same_mask():
    x = plait.Parameter(np.ones(100_000))
    with plait.Graph(seed=0) as graph:
        y = plait.dropout(x, 0.2)
        gradient = plait.grad(y.sum())[x]
    assert set(y.tolist()) == {0, 1.25}
    assert y.mean().item() == pytest.approx(1, abs=0.01)
    assert np.array_equal(gradient, y)
    assert np.array_equal(ArrayExecutor(graph).value(y), y)


def test_a_rate_of_one_drops_everything():
    with plait.Graph():
        assert plait.dropout([1, np.inf], 1).tolist() == [0, 0]


def test_dropout_is_off_where_nothing_is_trained():
    x = plait.ones(50)
    assert plait.dropout(x) is x
    with plait.Graph(train=False):
        assert nn.Dropout(0.9)(x) is x

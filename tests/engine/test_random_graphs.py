"""However a graph is run, it gives what the array executor gives in float64."""

import os

import numpy as np
import pytest
from closeness import assert_close
from engine.random_graphs import RandomGraph

import plait
from plait.testing import ArrayExecutor

SEEDS = range(int(os.environ.get("PLAIT_TEST_GRAPHS", 60)))
WAYS = [
    {},
    {"batching": False},
    {"passes": False},
    {"reads": 0.2},
    {"grad": False, "train": True},
    {"grad": False, "train": True, "reads": 0.2},
]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_way_agrees_with_the_array_executor(seed):
    model = RandomGraph(seed, passes=False)
    oracle = ArrayExecutor(model.graph, np.float64)
    values, gradients = [oracle.value(x) for x in model.results], oracle.grad(model.loss)
    for way in WAYS:
        run = RandomGraph(seed, **way)
        for number, (x, value) in enumerate(zip(run.results, values, strict=True)):
            assert_close(x, value, 1e-4, f"result {number} with {way}")
        if way.get("grad", True):
            found = plait.grad(run.loss)
            for ours, theirs in zip(run.parameters, model.parameters, strict=True):
                expected = gradients.get(theirs, np.zeros(ours.shape))
                assert_close(found[ours], expected, 3e-4, f"a gradient with {way}")


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_recomputed_moves_and_recorded_gradients_agree_with_the_usual_pass(seed):
    model, run = RandomGraph(seed), RandomGraph(seed, reads=0.2, wrap=plait.recompute)
    expected = plait.grad(model.loss)
    for create_graph in False, True:
        found = plait.grad(run.loss, create_graph=create_graph)
        for ours, theirs in zip(run.parameters, model.parameters, strict=True):
            assert (ours in found) == (theirs in expected)
            assert_close(found[ours].numpy(), expected[theirs], 3e-4)


def test_the_graphs_give_the_scheduler_something_to_batch():
    graphs = [RandomGraph(seed) for seed in range(10)]
    for model in graphs:
        model.loss.item()
    nodes, calls = np.sum([model.graph.stats() for model in graphs], axis=0)
    assert nodes > 2 * calls

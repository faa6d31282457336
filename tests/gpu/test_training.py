import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from closeness import assert_close
from gpu.programs import GPU, noise

import plait
from plait import nn
from plait.recipes import _demo
from plait.recipes._python_trees import Example, Tree

sys.path.append(str(Path(__file__).parents[2] / "benchmarks/speed"))


def test_the_demos_model_trains_as_on_the_cpu():
    def example(number):
        label = "ab"[number % 2]
        leaves = [Tree("leaf", label * (1 + i % 2), []) for i in range(1 + number % 3)]
        return Example(Tree("root", "", [Tree("branch", "", leaves), leaves[0]]), label)

    examples, losses = [example(number) for number in range(32)], {}
    for device in (GPU, "cpu"):
        plait.seed(0)
        model = _demo.Namer(examples, width=16).to(device)
        losses[device] = [step.loss for step in _demo.train(model, examples, 12, seed=0)]
        assert _demo.accuracy(model, examples) == 1
    assert_close(np.array(losses[GPU]), np.array(losses["cpu"]), 1e-3)


def test_a_step_of_the_tree_model_makes_few_launches_and_waits(counts):
    from native_models import Tree

    model = Tree(None, width=8).to(GPU)
    optimizer = plait.optim.Adam(model.parameters())
    for start in (0, 32):
        with counts("launches", "waits", "uploads") as made:
            with plait.Graph():
                loss = plait.add_n([model(tree) for tree in model.examples[start : start + 32]])
                optimizer.step(plait.grad(loss))
            assert 0 < loss.item() < np.inf
    if made:
        assert made["launches"] < 250
        assert made["waits"] <= 3
        assert made["uploads"] <= 4 + made["launches"] // 32


def test_work_is_sent_before_its_evaluation_ends(counts):
    x = plait.Parameter([0.5]).to(GPU)
    with counts("uploads") as made, plait.Graph(passes=False):
        for _ in range(100):
            x = x + 1
        assert x.item() == 100.5
    assert not made or made["uploads"] > 3


def test_threads_see_one_version_of_the_weights():
    a, b = (plait.Parameter(np.zeros(300)).to(GPU) for _ in range(2))
    optimizer = plait.optim.SGD([a, b], lr=1)

    def work(_):
        for _ in range(25):
            with plait.Graph():
                first = (a * 1).numpy()
                np.testing.assert_array_equal(first, np.full(300, first[0]))
                np.testing.assert_array_equal((b * 1).numpy(), first)
                optimizer.step(plait.grad((a + b).sum()))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert set(a.tolist()) == set(b.tolist()) == {-100}


def test_threads_that_pass_scratch_memory_to_each_other_get_the_same_gradients():
    """A shared operand's gradient goes through scratch memory, which each level takes and frees."""
    gain, *rows = (plait.Parameter(noise(8, seed=seed)).to(GPU) for seed in range(5))

    def gradient(_):
        with plait.Graph():
            states = rows
            for _ in range(300):
                states = [plait.tanh(state * gain + 1) for state in states]
            return plait.grad(plait.add_n(states).sum())[gain].tolist()

    alone = gradient(0)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(gradient, range(24))) == [alone] * 24


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSProp", "Adam", "AdamW"])
def test_rows_of_a_table_are_updated_as_on_the_cpu(name):
    tables = []
    for device in (GPU, "cpu"):
        table = nn.Embedding.from_vectors(noise(7, 130)).to(device)
        optimizer = getattr(plait.optim, name)(table.parameters(), lr=0.1)
        for rows in ([1, 5, 1], [5, 6]):
            with plait.Graph():
                optimizer.step(plait.grad((table(rows) ** 2).sum()))
        tables.append(table.weight.numpy())
    assert_close(*tables, 1e-5)

"""A product on a row that a batch looks up several times is done once, with the same results."""

import numpy as np
import pytest

import plait
from plait import nn
from plait.testing import ArrayExecutor


@pytest.mark.parametrize("seed", range(3))
def test_values_and_gradients_match_the_array_executor(seed):
    plait.seed(seed)
    random = np.random.default_rng(seed)
    tables, layer = [nn.Embedding(4, 12), nn.Embedding(4, 12)], nn.Linear(6, 5)
    with plait.Graph() as graph:
        outputs = []
        for table, row, start in random.integers([2, 4, 3], size=(80, 3)).tolist():
            x = tables[table](row)[3 * start : 3 * start + 6]
            outputs.append(layer(plait.stop_gradient(x) if random.random() < 0.1 else x))
        # Some of the repeats get no gradient at all.
        loss = (plait.stack(outputs[10:]) * random.normal(size=(70, 5))).sum()
    gradients, oracle = plait.grad(loss), ArrayExecutor(graph)
    for output in outputs:
        np.testing.assert_allclose(output.numpy(), oracle.value(output), atol=1e-5)
    for parameter, expected in oracle.grad(loss).items():
        np.testing.assert_allclose(gradients[parameter].numpy(), expected, atol=1e-4)

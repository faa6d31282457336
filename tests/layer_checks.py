"""What the tests of layers share."""

import numpy as np

import plait


def randomised(layer):
    """So that a bias of zero hides nothing."""
    numbers = np.random.default_rng(1)
    layer.load_state_dict(
        {name: numbers.normal(0, 0.4, w.shape) for name, w in layer.state_dict().items()}
    )
    return layer


def vectors(length, width, seed=0):
    return np.random.default_rng(seed).normal(size=(length, width)).astype(np.float32)


def kernel_calls(function, width, lengths):
    """For one graph that calls `function` on a list of vectors of each of these lengths."""
    table = plait.Parameter(vectors(max(lengths), width))
    with plait.Graph() as graph:
        results = [function([table[row] for row in range(length)]) for length in lengths]
        np.asarray(results[0])
    return graph.stats().kernel_calls

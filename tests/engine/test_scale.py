"""Very deep and very wide graphs. Their times are in benchmarks/scaling.py."""

import plait


def chain(length):
    """The result, the gradient and the most bytes used."""
    pool, w = plait.memory.Pool(), plait.Parameter(1.0)
    with plait.Graph(pool=pool) as graph:
        x = plait.tensor(0.0)
        for _ in range(length):
            x = x + w
        gradient = plait.grad(x)[w]
    assert graph.stats().nodes == length
    return x.item(), gradient.item(), pool.stats().peak


def test_a_chain_of_a_million_nodes_runs_both_ways_in_linear_memory():
    value, gradient, memory = chain(1_000_000)
    assert value == gradient == 1_000_000
    assert memory <= 12 * chain(100_000)[2]


def test_one_node_can_have_a_great_many_operands():
    w = plait.Parameter(1.0)
    with plait.Graph() as graph:
        loss = plait.add_n(w * 2 for _ in range(100_000))
        assert plait.grad(loss)[w].item() == loss.item() == 200_000
    assert graph.stats().kernel_calls < 10


def test_without_gradients_buffers_are_reused():
    pool = plait.memory.Pool()
    with plait.Graph(pool=pool, grad=False):
        x = plait.zeros(1000)
        for _ in range(5000):
            x = x + 1
        assert x.numpy()[0] == 5000
    assert pool.stats().peak < 5000 * x.size * 4 / 20

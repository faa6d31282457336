"""Without gradients, a graph's memory follows what is live, and what is live stays right."""

import random
import weakref

import numpy as np
import pytest
from concurrency import in_threads

import plait
from plait import nn
from plait.memory import Pool, default_pool

X = np.ones(16, np.float32)
LONG = plait.tensor(np.arange(100_000, dtype=np.float32))


def failing(layer, step, state):
    with pytest.raises(IndexError):
        layer(X)[plait.tensor(99) + step].item()
    return state


STEPS = {
    "nodes": lambda layer, step, state: plait.tanh(layer(state)),
    "fused nodes": lambda layer, step, state: plait.tanh(layer(state) * 0.5 + layer(state)) - 1,
    "large inputs": lambda layer, step, state: state + plait.tensor(np.zeros(20_000)).sum(),
    "signatures": lambda layer, step, state: state + 0 * LONG[step : step + 32 : 2],
    "failures": lambda layer, step, state: failing(layer, step, state) + 0,
}


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("batched", [False, True])
def test_a_long_episode_needs_no_more_memory_than_a_short_one(kind, batched):
    layer = nn.Linear(16, 16)

    def episode(steps):
        state, most = plait.tensor(X), 0
        for step in range(steps):
            state = STEPS[kind](layer, step, state)
            state.argmax().item()
            most = max(most, default_pool().stats().used)
        return most - before

    before = default_pool().stats().used
    if batched:
        short, long = (max(plait.map(episode, [steps] * 2)) for steps in (500, 3000))
    else:
        with plait.Graph(grad=False):
            short, long = episode(500), episode(3000)
    assert long < 2 * short and long < 1 << 20


@pytest.mark.parametrize("seed", range(5))
def test_tensors_of_every_age_keep_their_values(seed):
    layer, table = nn.Linear(16, 16), nn.Embedding(10, 16)
    moves = [
        lambda a, b, n: plait.tanh(layer(a) + b),
        lambda a, b, n: plait.tanh(a @ plait.tanh(layer.weight.T) + table(n)),
        lambda a, b, n: plait.stack([a, b])[n % 2],
        lambda a, b, n: a.reshape(4, 4).reshape(-1),
        lambda a, b, n: layer.weight[n],
        lambda a, b, n: plait.tanh(layer.bias),
        lambda a, b, n: plait.tensor(X * n) * plait.sigmoid(b) / 10,
    ]

    def run(grad):
        draw, read = random.Random(seed), []
        with plait.Graph(grad=grad):
            held = [plait.tensor(X) + n for n in range(40)]
            for _ in range(3000):
                made = draw.choice(moves)(*draw.sample(held, 2), draw.randrange(10))
                held[min(39, int(draw.expovariate(0.2)))] = made
                if draw.random() < 0.2:
                    read.append(draw.choice(held).numpy())
            return read + [x.numpy() for x in held]

    np.testing.assert_allclose(run(grad=False), run(grad=True), atol=1e-4)


def churn(count=1500):
    for step in range(count):
        (plait.tensor(X) + step).sum().item()


def test_a_failed_tensor_keeps_its_error_and_its_second_chance():
    broken = [True]
    flaky = plait.custom_op(lambda x: x + 1 // (not broken), shape=lambda shape: shape)
    with plait.Graph(grad=False):
        result = flaky(plait.tensor(X) * 2) * nn.Linear(16, 16).bias.shape[0]
        churn()
        with pytest.raises(ZeroDivisionError):
            result.numpy()
        broken.clear()
        churn()
        assert result.tolist() == [48] * 16


def test_work_on_parameters_alone_is_not_repeated_and_keeps_its_version():
    weight = plait.Parameter(X)
    with plait.Graph(grad=False) as graph:
        churn(3)
        assert plait.exp(weight).sum().item() == pytest.approx(16 * np.e)
        plait.optim.SGD([weight], lr=1).step(plait.Gradients({weight: X}))
        churn()
        nodes = graph.stats().nodes
        assert plait.exp(weight).sum().item() == pytest.approx(16 * np.e)
        assert graph.stats().nodes == nodes and (weight + 0).tolist() == X.tolist()


def test_a_value_is_freed_when_an_old_tensor_goes_even_on_another_thread():
    pool = Pool()
    with plait.Graph(grad=False, pool=pool):
        held = [plait.ones(250_000) + 1]
        churn()
        held.append(held[0][10:20])
        del held[0]
        churn()
        assert pool.stats().used > 1e6 and held[0].tolist() == [2] * 10
        in_threads(1, lambda _: held.clear())
        assert pool.stats().used < 1e5


def test_custom_operations_are_let_go():
    with plait.Graph(grad=False):
        for step in range(3000):

            def forward(x):
                return x

            plait.custom_op(forward, shape=lambda shape: shape)(plait.tensor(X)).numpy()
            if step == 0:
                first = weakref.ref(forward)
        assert first() is None


def test_a_picture_shows_what_the_graph_still_has():
    layer = nn.Linear(16, 16)
    with plait.Graph(grad=False) as graph:
        state = layer(X)
        churn()
        plait.tanh(layer(state))
    assert "tanh" in graph.to_dot(layer) and "weight" in graph.to_dot(layer)
    assert "tanh" in graph.to_svg(layer)


def test_an_unbroken_run_of_failed_reads_is_reclaimed():
    table, used = plait.Parameter(np.eye(64)), []
    with plait.Graph(grad=False):
        state = plait.tanh(table[0])
        for _ in range(20_000):
            with pytest.raises(IndexError):
                table[(state @ table).argmax() + 999].numpy()
            used.append(plait.memory.default_pool().stats().used)
    assert max(used[10_000:]) < max(used[:10_000]) + (1 << 20)

"""Every graph, example and request sees one version of all the weights, tables included."""

import random
import threading

import numpy as np
import pytest
from concurrency import in_threads

import plait
from plait import nn


def on_another_thread(function):
    in_threads(1, lambda _: function())


def step(table, rows, *dense):
    """Adds 1 to those rows, and to the other parameters."""
    with plait.Graph():
        loss = plait.add_n([table[rows].sum(), *(each.sum() for each in dense)])
        gradients = plait.grad(-loss)
    plait.optim.SGD([table, *dense], lr=1).step(gradients)


@pytest.mark.parametrize("seed", range(20))
def test_each_open_graph_keeps_the_table_that_it_saw(seed):
    draw, values = random.Random(seed), np.arange(16, dtype=np.float32).reshape(8, 2)
    table, anchor, graphs, views = plait.Parameter(values), plait.Parameter(0.0), [], []
    for _ in range(80):
        rows, action = draw.sample(range(8), 2), draw.randrange(12)
        if action < 2:
            with plait.Graph(grad=draw.random() < 0.5) as graph:
                anchor * 1
            graphs.append((graph, values.copy()))
        elif action < 5:
            step(table, rows, *[anchor] * draw.randrange(2))
            values[rows] += 1
        elif action == 5 and draw.random() < 0.3:
            table.assign(values := values * 2)
        elif action == 5:
            plait.optim.SGD([table], lr=1).step(plait.Gradients({table: -np.ones((8, 2))}))
            values += 1
        elif action == 6:
            views = [(table.numpy(), values.copy())][: draw.randrange(2)]
        elif graphs and action == 7:
            graphs.pop(draw.randrange(len(graphs)))[0].close()
        elif graphs:
            graph, seen = draw.choice(graphs)
            with graph:
                assert np.array_equal(table[[rows[0], -1]].numpy(), seen[[rows[0], -1]])
                assert draw.random() < 0.9 or np.array_equal((table * 1).numpy(), seen)
        assert all(np.array_equal(*pair) for pair in views)
    assert np.array_equal(table.numpy(), values)


def test_a_step_copies_only_the_rows_that_it_touches():
    table, pool = plait.Parameter(np.zeros((1 << 16, 16))), plait.memory.default_pool()
    with plait.Batcher(lambda row: table[row][0].item()) as batcher:
        before, graphs = pool.stats().used, []
        for count in range(20):
            with plait.Graph():
                graphs.append(table[3][0])
            step(table, [3, count + 4])
            assert batcher(3) == count + 1
        assert pool.stats().used - before < table.size * 4 / 2
    assert [each.item() for each in graphs] == list(range(20))


def test_readers_never_see_a_table_and_a_matrix_from_two_steps():
    table, dense = plait.Parameter(np.zeros((4, 64))), plait.Parameter(np.zeros((256, 256)))
    done = threading.Event()

    def work(number):
        for _ in range(150 if number == 0 else 0):
            step(table, [1, 2], dense)
        while number and not done.is_set():
            with plait.Graph(grad=False):
                seen = [table[1].min().item(), dense.max().item(), table[2].max().item()]
            assert len(set(seen)) == 1
        done.set()

    in_threads(3, work)


def test_a_frozen_table_is_loaded_in_the_same_step_as_the_rest():
    model = nn.Module()
    model.embed = nn.Embedding.from_vectors([[1.0]], freeze=True)
    model.scale = plait.Parameter([1.0])
    with plait.Graph(grad=False):
        scale = model.scale * 1
        model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()})
        assert (model.embed(0) * scale).item() == 1
    assert (model.embed(0) * model.scale).item() == 4


@pytest.mark.filterwarnings("ignore:.*not batched")
def test_all_that_a_request_does_sees_its_version():
    w = plait.Parameter([1.0])

    def read(_=None):
        return (w * 1).item()

    def serve(_):
        seen = [w.item()]
        on_another_thread(lambda: w.assign(w.numpy() + 1))
        for options in {}, {"train": True}, {"threads": 2, "batch": 1}, {"grad": True}:
            seen += plait.map(read, range(2), **options)
        with plait.Graph():
            seen.append(read())
        return {*seen, read(), float(w), w.numpy()[0]}

    with plait.Batcher(serve) as batcher:
        assert [batcher(None) for _ in range(2)] == [{1}, {2}]


def test_an_example_that_trains_sees_its_own_steps():
    table = plait.Parameter([[0.0]])

    def train(_):
        seen = []
        for _ in range(2):
            seen += plait.map(lambda _: table[0].item(), [0])
            step(table, [0])
        return [*seen, table.item()]

    assert plait.map(train, range(2), batch=1) == [[0, 1, 2], [2, 3, 4]]


def test_an_old_row_is_stored_once_however_many_graphs_see_it():
    table, pool = plait.Parameter(np.zeros((4096, 64))), plait.memory.default_pool()
    small, kept = plait.memory.Pool(), []
    before = pool.stats().used
    for count in range(64):
        with plait.Graph(grad=False, pool=small):
            kept.append(table[0].sum())
        step(table, list(range(count * 64, count * 64 + 64)))
    grown = pool.stats().used - before
    assert grown < 64 * (96 << 10) + 2 * table.size * 4
    assert [each.item() for each in kept] == [0] + [64] * 63


def test_an_example_reads_its_version_through_a_tied_view():
    model = nn.Module()
    model.w = plait.Parameter([[1.0, 2.0]])
    model.tied, model.row = model.w.T, model.w[0]

    def read(_):
        first = model.w.sum().item()
        on_another_thread(lambda: model.w.assign([[5.0, 5.0]]))
        return first, model.tied.numpy().sum(), model.row.numpy().sum()

    assert plait.map(read, [0]) == [(3, 3, 3)] and model.row.tolist() == [5, 5]

"""Several graphs in one thread, and one graph in several."""

import asyncio
import contextvars
import threading

import numpy as np
import pytest
from concurrency import PATIENCE, Tagger, in_threads, sentences

import plait


def test_an_ensemble_is_queried_in_turns():
    models, words = [Tagger(seed=seed) for seed in range(3)], [3, 1, 4, 1, 5]
    graphs, states = [plait.Graph() for _ in models], [None] * len(models)
    for length, word in enumerate(words, start=1):
        for index, (model, graph) in enumerate(zip(models, graphs, strict=True)):
            with graph:
                states[index] = model.lstm.cells[0](model.embed(word), states[index])
            scores = model.head(states[index][0])
            assert scores.graph is graph
            np.testing.assert_allclose(scores, model.scores([words[:length]])[0], atol=1e-5)


def test_a_nested_graph_leaves_the_outer_one_as_it_was():
    weight = plait.Parameter(3.0)
    with plait.Graph() as outer:
        square = weight * weight
        with plait.Graph() as inner:
            cube = weight**3
            assert cube.graph is inner and (square + 1).graph is outer
            slope = plait.grad(cube)[weight]
            with pytest.raises(RuntimeError, match="tensors of one graph"):
                square + cube
        inner.close()
        assert (weight + 1).graph is outer
        assert plait.grad(square * slope)[weight].item() == pytest.approx(6 * 27)


def test_a_graph_is_handed_from_thread_to_thread():
    weight = plait.Parameter(2.0)
    with plait.Graph() as graph:
        power = weight * 1

    def extend(_):
        with graph:
            return power * (weight + 0)

    for _ in range(3):
        (power,) = in_threads(1, extend)
    assert in_threads(1, lambda _: plait.grad(power)[weight].item()) == [4 * 2**3]


def test_a_thread_ignores_a_graph_that_it_only_inherited():
    weight = plait.Parameter(1.0)

    def graphs_used(_=None):
        before = (weight + 1).graph
        with plait.Graph() as own:
            assert (weight + 1).graph is own
        return before, (weight + 1).graph

    with plait.Graph() as graph:
        context = contextvars.copy_context()
        assert in_threads(1, lambda _: context.run(graphs_used)) == [(None, None)]
        assert in_threads(1, graphs_used) == [(None, None)]
        assert asyncio.run(asyncio.to_thread(graphs_used)) == (None, None)
        assert graphs_used() == (graph, graph)


@pytest.mark.parametrize("grad", [True, False])
def test_threads_in_one_graph_at_once_get_right_answers(grad):
    model, graph = Tagger(), plait.Graph(grad=grad)
    batches = [sentences(16, seed) for seed in range(4)]
    expected = [model.scores(batch) for batch in batches]

    def work(thread):
        with graph:
            for _ in range(25):
                scores = plait.stack([model(words) for words in batches[thread]])
                np.testing.assert_allclose(scores.numpy(), expected[thread], atol=1e-5)
        return graph.stats().nodes

    assert max(in_threads(4, work)) > 4 * 25 * 16


def test_closing_a_graph_under_other_threads_gives_them_a_clear_error():
    model, graph, batch = Tagger(), plait.Graph(grad=False), sentences(32)
    expected, under_way = model.scores(batch), threading.Semaphore(0)

    def work(thread):
        if thread == 0:
            assert all(under_way.acquire(timeout=PATIENCE) for _ in range(6))
            return graph.close()
        with pytest.raises(RuntimeError, match="the graph has been closed"), graph:
            while True:
                scores = plait.stack([model(words) for words in batch])
                np.testing.assert_allclose(scores.numpy(), expected, atol=1e-5)
                under_way.release()

    in_threads(4, work)


def test_tensors_may_die_on_one_thread_while_another_evaluates_their_graph():
    layer, graph = plait.nn.Linear(256, 256), plait.Graph(grad=False)
    with graph:
        doomed = [layer(np.ones(256)) for _ in range(2000)]
        kept = [plait.tanh(tensor) for tensor in doomed[::100]]

    def work(thread):
        while thread and doomed:
            del doomed[-1:]
        return plait.stack(kept).numpy()

    for values in in_threads(3, work):
        np.testing.assert_allclose(values - plait.tanh(layer(np.ones(256))).numpy(), 0, atol=1e-5)

import asyncio
import copy
import threading

import numpy as np
import pytest
from concurrency import PATIENCE, Tagger, batches_of, in_threads, sentences

import plait
from plait.memory import default_pool

THREADS, EXAMPLES = 16, 1000


def meeting_point(count):
    """An identity operation that passes only while `count` evaluations are all under way."""
    barrier, met = threading.Barrier(count), []

    def forward(x):
        met.append(barrier.wait(PATIENCE))
        return x

    return plait.custom_op(forward, lambda gradient, *_: gradient, shape=lambda shape: shape), met


def own_order(thread, count):
    return [(thread + turn) % count for turn in range(count)]


def test_sixteen_threads_give_the_single_thread_values():
    batches = batches_of(50, sentences(EXAMPLES))
    alone = Tagger()
    expected = [alone.scores(batch) for batch in batches]
    model, (meet, met) = Tagger(), meeting_point(THREADS)  # Fresh, so threads race to pack it.

    def work(thread):
        compared = 0
        for turn, index in enumerate(own_order(thread, len(batches))):
            with plait.Graph(train=False, grad=False):
                scores = plait.stack([model(words) for words in batches[index]])
                found = (scores if turn % 5 else meet(scores)).numpy()
            np.testing.assert_allclose(found, expected[index], atol=1e-6)
            compared += len(found)
        return compared

    assert sum(in_threads(THREADS, work)) == THREADS * EXAMPLES
    assert len(met) == THREADS * len(batches) // 5


def test_sixteen_threads_give_the_single_thread_gradients():
    model, batches = Tagger(), batches_of(50, sentences(EXAMPLES))
    (meet, met), parameters = meeting_point(THREADS), model.parameters()

    def gradients(batch, through=lambda loss: loss):
        with plait.Graph():
            found = plait.grad(through(model.loss(batch)))
        return np.concatenate([found[parameter].numpy().ravel() for parameter in parameters])

    expected = [gradients(batch) for batch in batches]

    def work(thread):
        compared = 0
        for turn, index in enumerate(own_order(thread, len(batches))):
            found = gradients(batches[index]) if turn % 5 else gradients(batches[index], meet)
            assert np.abs(found - expected[index]).max() < 1e-5 < np.abs(found).max()
            compared += len(batches[index])
        return compared

    assert sum(in_threads(THREADS, work)) == THREADS * EXAMPLES
    assert len(met) == THREADS * len(batches) // 5


def test_batching_stays_on_in_every_thread():
    model = Tagger()

    def work(_):
        with plait.Graph() as graph:
            model.loss(sentences(50)).item()
        return graph.stats()

    assert all(stats.nodes > 20 * stats.kernel_calls for stats in in_threads(4, work))


def test_threads_share_one_packed_copy():
    layer = plait.nn.Linear(512, 512)
    weight_bytes = 4 * layer.weight.size
    before = default_pool().stats().used

    def work(_):
        for _ in range(5):
            with plait.Graph(grad=False):
                layer(np.ones((8, 512))).numpy()

    in_threads(8, work)
    assert default_pool().stats().used - before < 1.1 * weight_bytes


def test_a_copied_layer_shares_its_weights():
    layer = plait.nn.Linear(2, 2)
    twin = copy.copy(layer)
    layer.bias.assign([1, 2])
    assert twin([0, 0]).tolist() == [1, 2]


def test_interleaved_asyncio_tasks_each_keep_their_graph():
    model, examples, turns = Tagger(), sentences(20), []

    async def score(number, words):
        with plait.Graph(grad=False) as graph:
            vectors = []
            for word in words:
                await asyncio.sleep(0)
                turns.append(number)
                vectors.append(model.embed(word))
            assert all(vector.graph is graph for vector in vectors)
            scores = model.head(model.lstm(vectors)[0][-1])
            return await asyncio.to_thread(scores.numpy)

    async def serve():
        return await asyncio.gather(*(score(*numbered) for numbered in enumerate(examples)))

    np.testing.assert_allclose(asyncio.run(serve()), model.scores(examples), atol=1e-5)
    assert turns != sorted(turns)


@pytest.mark.parametrize("threads", [1, 4])
def test_seeded_draws_do_not_depend_on_other_threads(threads):
    def draw(_):
        with plait.Graph(seed=3):
            return plait.dropout(plait.ones(64)).tolist()

    assert in_threads(threads, draw) == [draw(0)] * threads

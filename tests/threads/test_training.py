import threading

import numpy as np
import pytest
from concurrency import PATIENCE, Tagger, batches_of, in_threads, same_weights, sentences

import plait
from plait import nn

WIDTH = 128


class Counter(nn.Module):
    """Each step adds one to every weight, so a part of a step shows as two different numbers."""

    def __init__(self):
        self.table = plait.Parameter(np.zeros((8, 16 * WIDTH)))
        self.layers = [plait.Parameter(np.zeros((WIDTH, WIDTH))) for _ in range(4)]

    def step(self, optimizer):
        with plait.Graph():
            rows = plait.take(self.table, list(range(8)), 0)
            optimizer.step(plait.grad(-plait.add_n([x.sum() for x in [rows, *self.layers]])))

    def counts(self):
        """What one graph sees of the layers, through products, a read at a time."""
        with plait.Graph(grad=False):
            mean = np.full((8, WIDTH), 1 / WIDTH)
            return set(np.concatenate([(mean @ layer).numpy() for layer in self.layers]).flat)


def beside_training(model, read, steps=150, readers=3):
    """Everything that `read` gave on other threads while one thread trained."""
    optimizer, done = plait.optim.SGD(model.parameters(), lr=1), threading.Event()
    a_read = threading.Event()

    def work(thread):
        seen = []
        while thread and not done.is_set():
            seen.append(read())
            a_read.set()
        if thread == 0:
            try:
                for step in range(steps):
                    model.step(optimizer)
                    if step % 10 == 0:  # However unfair the scheduler is, readers get turns.
                        a_read.clear()
                        assert a_read.wait(PATIENCE)
            finally:
                done.set()
        return seen

    return [value for seen in in_threads(1 + readers, work) for value in seen]


def test_readers_beside_a_trainer_see_only_whole_steps():
    model = Counter()
    seen = beside_training(model, model.counts)
    assert all(len(counts) == 1 for counts in seen)
    assert len(set.union(*seen)) > 3 and model.counts() == {150}


def test_table_rows_beside_a_trainer_are_each_whole():
    model = Counter()

    def rows():
        with plait.Graph(grad=False):
            found = plait.take(model.table, list(range(8)) * 8, 0).numpy()
        assert (found == found[:, :1]).all()
        return found[0, 0]

    assert len(set(beside_training(model, rows))) > 3


def test_a_state_dict_beside_a_trainer_is_of_one_step():
    model = Counter()

    def counts():
        return {edge for x in model.state_dict().values() for edge in (x.min(), x.max())}

    seen = beside_training(model, counts)
    assert all(len(counts) == 1 for counts in seen) and len(set.union(*seen)) > 3


def test_a_graph_keeps_its_weights_from_forward_to_backward():
    first, second = plait.Parameter(2.0), plait.Parameter(3.0)
    optimizer = plait.optim.SGD([first, second], lr=1)
    with plait.Graph():
        square = first * first
        in_threads(1, lambda _: optimizer.step(plait.Gradients({first: -10, second: -10})))
        loss = square * second
        gradients = plait.grad(loss)
    assert [loss.item(), gradients[first].item(), gradients[second].item()] == [12, 12, 4]
    assert [first.item(), second.item()] == [12, 13]


@pytest.mark.parametrize("shared", [True, False], ids=["one optimizer", "one each"])
def test_asynchronous_steps_are_never_lost(shared):
    model = Counter()
    common = plait.optim.SGD(model.parameters(), lr=1)

    def work(thread):
        # Opposite orders would deadlock if steps took their locks as listed.
        own = plait.optim.SGD(model.parameters()[:: 1 if thread % 2 else -1], lr=1)
        for _ in range(50):
            model.step(common if shared else own)
            assert len(model.counts()) == 1

    in_threads(4, work)
    assert all((weights == 200).all() for weights in model.state_dict().values())
    assert common.steps == (200 if shared else 0)


@pytest.mark.parametrize("hogwild", [False, True], ids=["whole steps", "hogwild"])
def test_threads_learn_together_from_stale_gradients(hogwild):
    """All four compute from the same weights, and then step in turn, so every run is the same."""
    model, held_out = Tagger(), sentences(200, seed=99)
    optimizer = plait.optim.Adam(model.parameters(), lr=0.01, hogwild=hogwild)
    barrier = threading.Barrier(4)

    def work(thread):
        for batch in batches_of(16, sentences(640, thread)):
            with plait.Graph():
                gradients = plait.grad(model.loss(batch))
            barrier.wait(PATIENCE)
            for turn in range(4):
                if turn == thread:
                    optimizer.step(gradients)
                barrier.wait(PATIENCE)

    in_threads(4, work)
    assert np.mean(model.scores(held_out).argmax(1) == [words[-1] % 5 for words in held_out]) > 0.95


def test_hogwild_steps_that_race_on_different_rows_are_never_lost():
    table = plait.Parameter(np.zeros((4, 16 * WIDTH)))
    optimizer = plait.optim.SGD([table], lr=1, hogwild=True)

    def work(thread):
        for _ in range(200):
            with plait.Graph():
                optimizer.step(plait.grad(-(thread + 1) * table[thread].sum()))

    in_threads(4, work)
    assert (table.numpy().T == [200, 400, 600, 800]).all()


def test_hogwild_writes_in_place_even_under_a_reader():
    weight = plait.Parameter(np.zeros(4))
    view = weight.numpy()
    plait.optim.SGD([weight], lr=1, hogwild=True).step(plait.Gradients({weight: np.ones(4)}))
    assert view.tolist() == [-1] * 4


def test_adding_the_threads_gradients_equals_one_thread_on_the_whole_batch():
    def train(threads):
        model = Tagger()
        optimizer = plait.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for batch in batches_of(64, sentences(320)):

            def gradients(thread, batch=batch):
                with plait.Graph():
                    return plait.grad(model.loss(batch[thread::threads]))

            optimizer.step(sum(in_threads(threads, gradients)))
        return model.state_dict()

    alone, together = train(1), train(4)
    assert same_weights(together, train(4)) and not same_weights(alone, Tagger().state_dict())
    for name in alone:
        np.testing.assert_allclose(together[name], alone[name], atol=1e-5)

"""What graphs, models and optimizers take from pools, and when they give it back."""

import gc

import numpy as np
import pytest
from concurrency import (
    Tagger,
    batches_of,
    on_linux,
    run_script,
    same_weights,
    sentences,
    unsanitized,
)

import plait
from plait.memory import Pool, default_pool

MIB = 1 << 20


@pytest.fixture
def used():
    """Bytes taken from the default pool since the test began, with the cycle collector off."""
    gc.collect()
    gc.disable()
    before = default_pool().stats().used
    yield lambda: default_pool().stats().used - before
    gc.enable()


def step(model, optimizer, batch, pool=None):
    with plait.Graph(pool=pool):
        loss = model.loss(batch)
        optimizer.step(plait.grad(loss))
        return loss.item()


def test_parameters_gradients_and_state_come_from_the_pool_and_go_back(used):
    def mebibytes():
        return round(used() / MIB)

    weights = plait.Parameter(np.ones(MIB // 4))
    assert mebibytes() == 1
    with plait.Graph():
        loss = (weights * 2).sum()
        gradients = plait.grad(loss)
    assert mebibytes() == 3
    del loss
    assert mebibytes() == 2
    optimizer = plait.optim.Adam([weights])
    optimizer.step(gradients)
    assert mebibytes() == 4
    del gradients
    assert mebibytes() == 3
    del optimizer, weights
    assert used() == 0


def test_a_graph_lives_as_long_as_one_tensor_or_until_it_is_closed():
    pool, model = Pool(), Tagger()
    for end in ("dropped", "closed"):
        with plait.Graph(pool=pool):
            loss = model.loss(sentences(4))
            loss.item()
        assert pool.stats().used > 0
        if end == "closed":
            loss.graph.close()
        else:
            del loss
        assert pool.stats().used == 0


@pytest.mark.parametrize("length", [256, MIB // 4])
def test_without_gradients_unreadable_values_are_reused(length):
    def run(grad):
        pool = Pool()
        with plait.Graph(pool=pool, grad=grad, passes=False):
            x, kept = plait.tensor(np.zeros(length)), []
            for depth in range(60):
                x = x + 1
                if depth % 30 == 0:
                    kept.append(x[:1])
            assert [value.item() for value in [x[0], *kept]] == [60, 1, 31]
        return pool.stats().peak / (4 * length)

    assert run(grad=True) >= 60 and run(grad=False) <= 4


def test_a_decoder_that_reads_as_it_goes_holds_only_its_last_values():
    pool, model = Pool(), Tagger()
    with plait.Graph(pool=pool, grad=False):
        state, word, peaks = None, 0, []
        for _ in range(500):
            state = model.lstm.cells[0](model.embed(word), state)
            word = model.head(state[0]).argmax().item()
            peaks.append(pool.stats().peak)
    assert peaks[-1] == peaks[10]


def test_training_in_steady_state_asks_the_system_for_nothing():
    pool, model = Pool(max_chunk=64 << 10), Tagger()
    optimizer = plait.optim.Adam(model.parameters())

    def epoch():
        for batch in batches_of(32, sentences(320)):
            step(model, optimizer, batch, pool)
        return pool.stats().system_allocations, default_pool().stats().system_allocations

    warm = epoch()
    assert warm[0] > 4 and epoch() == epoch() == warm


def test_after_running_out_of_memory_anywhere_in_a_step_nothing_is_changed_or_lost(used):
    model, batch, chunk = Tagger(), sentences(40), 16 << 10
    optimizer = plait.optim.Adam(model.parameters())
    step(model, optimizer, batch)
    weights, stages = {k: v.copy() for k, v in model.state_dict().items()}, []
    for chunks in range(2, 100):
        pool = Pool(max_chunk=chunk, limit=chunks * chunk)
        try:
            with plait.Graph(pool=pool):
                stage, loss = "forward", model.loss(batch)
                loss.item()
                stage = "backward"
                optimizer.step(plait.grad(loss))
            break
        except MemoryError as error:
            assert "the limit is" in str(error)
            stages.append(stage)
        loss = None
        assert pool.stats().used == 0 and optimizer.steps == 1
        assert same_weights(model.state_dict(), weights)
        with plait.Graph(pool=pool):
            assert plait.grad(model.loss(batch[:1])).norm() > 0
    assert set(stages) == {"forward", "backward"} and optimizer.steps == 2
    del model, optimizer, loss
    assert used() == 0


def test_a_graph_that_ran_out_of_memory_carries_on_once_there_is_room():
    pool, model, batch = Pool(max_chunk=64 << 10, limit=MIB), Tagger(), sentences(40)
    obstacle = pool.alloc(MIB - (128 << 10))
    with plait.Graph(pool=pool):
        scores = plait.stack([model(words) for words in batch])
    with pytest.raises(MemoryError):
        scores.numpy()
    obstacle.free()
    np.testing.assert_allclose(scores.numpy(), model.scores(batch), atol=1e-5)


def test_only_graphs_that_are_alive_keep_old_weights(used):
    weights = plait.Parameter(np.ones(MIB // 4))
    optimizer, gradients = plait.optim.SGD([weights]), plait.Gradients({weights: weights})
    with plait.Graph(grad=False):
        total = weights.sum()
    for _ in range(5):
        optimizer.step(gradients)
    assert round(used() / MIB) == 3 and total.item() == MIB // 4
    del total
    assert round(used() / MIB) == 2


def test_map_gives_everything_back_even_after_an_error(used):
    model = Tagger()
    model.scores(sentences(200))

    def best(words):
        return model(words).argmax().item() + 1 / (len(words) < 100)

    for _ in range(2):  # The first time packs the weights.
        before = used()
        plait.map(best, sentences(100), threads=2)
        with pytest.raises(ZeroDivisionError):
            plait.map(best, [*sentences(100), [0] * 100], threads=2)
    assert used() == before


@on_linux
@unsanitized
def test_a_step_that_runs_out_of_memory_changes_nothing():
    run_script("""
        import resource, numpy, plait
        small, large = plait.Parameter([0.0]), plait.Parameter(numpy.zeros(17 << 20, "f"))
        optimizer = plait.optim.SGD([small, large], lr=1)
        with plait.Graph():
            gradients = plait.grad(small.sum() + large.sum())
        held = large.numpy()  # So the step needs a fresh buffer, which is larger than a chunk.
        used = plait.memory.default_pool().stats().used
        limits = resource.getrlimit(resource.RLIMIT_AS)
        with open("/proc/self/statm") as figures:
            mapped = int(figures.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (30 << 20), limits[1]))
        try:
            optimizer.step(gradients)
        except MemoryError as error:
            assert "the system refused" in str(error)
        assert (small.item(), large.numpy().min(), optimizer.steps) == (0, 0, 0)
        assert plait.memory.default_pool().stats().used == used
        resource.setrlimit(resource.RLIMIT_AS, limits)
        optimizer.step(gradients)
        assert (small.item(), large.numpy().max(), held.min()) == (-1, -1, 0)
    """)

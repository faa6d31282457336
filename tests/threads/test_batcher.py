import asyncio
import contextvars
import os
import queue
import runpy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from concurrency import PATIENCE, Tagger, in_threads, run_script, sentences, unsanitized

import plait
from plait import nn
from plait.memory import Pool, default_pool


def add_one(n):
    return (plait.tensor(n) + 1).item()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Gate:
    """A function whose request "hold" blocks the batcher's thread, so that others queue up."""

    def __init__(self, function=add_one):
        self.function, self.held, self.opened = function, threading.Event(), threading.Event()

    def __call__(self, request):
        if request != "hold":
            return self.function(request)
        self.held.set()
        assert self.opened.wait(PATIENCE)

    async def queue_up(self, batcher, requests):
        holder = asyncio.create_task(batcher.acall("hold"))
        assert await asyncio.to_thread(self.held.wait, PATIENCE)
        tasks = [asyncio.create_task(batcher.acall(request)) for request in requests]
        await asyncio.sleep(0)
        self.holder = holder
        return tasks


def together(function, requests, **settings):
    """The outcomes of requests that reach the batcher all at once, and its stats."""

    async def main():
        async with plait.Batcher(gate := Gate(function), **settings) as batcher:
            tasks = await gate.queue_up(batcher, requests)
            gate.opened.set()
            return await asyncio.gather(*tasks, return_exceptions=True), batcher.stats()

    return asyncio.run(main())


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_and_tasks_get_what_map_gives(threads):
    model, examples = Tagger(), sentences(60)

    def predict(words):
        return model(words).numpy()

    async def ask_all():
        return await asyncio.gather(*map(batcher.acall, examples))

    def client(number):
        return asyncio.run(ask_all()) if number % 2 else [batcher(words) for words in examples]

    with plait.Batcher(predict, max_batch=16, threads=threads) as batcher:
        for answers in in_threads(4, client):
            np.testing.assert_allclose(answers, plait.map(predict, examples), atol=1e-5)
    stats = batcher.stats()
    assert stats[:6] == (0, 0, 240, 0, 0, 0) and 1 <= stats.mean_batch <= stats.largest_batch <= 16
    assert 0 < stats.median_latency <= stats.p99_latency


def test_waiting_requests_are_batched():
    sizes = []
    counted = plait.custom_op(lambda x: sizes.append(len(x)) or x, shape=lambda shape: shape)
    answers, stats = together(lambda n: counted(plait.tensor(n)).item(), range(10), max_batch=4)
    assert answers == list(range(10)) and sizes == [4, 4, 2] and stats.largest_batch == 4


def test_each_kind_of_error_reaches_only_its_own_caller():
    table = nn.Embedding(3, 2)
    requests = [
        lambda: add_one(1),
        lambda: plait.stack([]),
        lambda: table(plait.tensor(7) + 0).tolist(),
        lambda: (plait.ones((2000, 1)) + plait.ones(2000)).numpy(),
        lambda: add_one(1) / 0,
        lambda: add_one(2),
    ]
    pool = Pool(max_chunk=1 << 20, limit=1 << 20)
    answers, stats = together(lambda request: request(), requests, pool=pool)
    assert (answers[0], answers[-1], stats.failed) == (2, 3, 4)
    kinds = [ValueError, IndexError, MemoryError, ZeroDivisionError]
    assert all(map(isinstance, answers[1:-1], kinds)), answers


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, StopIteration])
def test_no_exception_ends_the_batcher(error):
    def fail(*_):
        raise error

    in_a_kernel = plait.custom_op(fail, shape=lambda shape: shape)
    with plait.Batcher(lambda request: request()) as batcher:
        for request in (fail, lambda: in_a_kernel(plait.ones(1)).item()):
            with pytest.raises(error):
                batcher(request)
            assert batcher(lambda: add_one(1)) == 2


def endless(unwound):
    def function(n):
        try:
            while n is None:
                add_one(0)
            return add_one(n)
        finally:
            unwound.append(n)

    return function


def test_a_request_that_never_ends_holds_nobody_up_and_can_be_stopped():
    async def main():
        task = asyncio.create_task(batcher.acall(None))
        await asyncio.sleep(0)
        assert [await batcher.acall(n) for n in range(3)] == [1, 2, 3]
        task.cancel()
        with pytest.raises(TimeoutError, match=r"within 0\.05 seconds"):
            await batcher.acall(None, timeout=0.05)

    with plait.Batcher(endless(unwound := [])) as batcher:
        asyncio.run(main())
        with pytest.raises(TimeoutError, match=r"\[Batcher\]"):
            batcher(None, timeout=0.05)
        assert batcher(5, timeout=PATIENCE) == 6
    assert None in unwound and batcher.stats()[:6] == (0, 0, 4, 0, 3, 0)


def test_a_full_queue_refuses_and_a_cancelled_request_makes_room():
    started = []

    async def main():
        async with plait.Batcher(gate := Gate(started.append), max_queue=2) as batcher:
            first, second = await gate.queue_up(batcher, [1, 2])
            with pytest.raises(queue.Full, match="max_queue"):
                await batcher.acall(3)
            with pytest.raises(queue.Full):
                batcher(3)
            first.cancel()
            third = asyncio.create_task(batcher.acall(4))
            await asyncio.sleep(0)
            assert batcher.stats()[:6] == (2, 1, 0, 0, 1, 2)
            gate.opened.set()
            await asyncio.gather(second, third)

    asyncio.run(main())
    assert started == [2, 4]


def test_closing_finishes_what_was_accepted_without_blocking_the_loop():
    async def main():
        batcher = plait.Batcher(gate := Gate(), max_batch=2)
        tasks = await gate.queue_up(batcher, range(5))
        closing = asyncio.create_task(batcher.aclose())
        await asyncio.sleep(0.01)
        with pytest.raises(RuntimeError, match="closed"):
            await batcher.acall(9)
        assert not closing.done()
        gate.opened.set()
        await closing
        assert batcher.stats().completed == 6
        assert await asyncio.gather(*tasks) == [1, 2, 3, 4, 5]

    asyncio.run(main())


@pytest.mark.parametrize("change", ["step", "reload"])
def test_a_request_keeps_its_weights_and_a_later_one_sees_the_new(change, tmp_path):
    model = Tagger(width=1)
    table, layer = model.embed, model.head
    started, changed = threading.Event(), threading.Event()

    def read(waits):
        (layer.weight + 0).tolist()
        started.set()
        while waits and not changed.is_set():
            add_one(0)
        return table(0).item(), (layer.weight + 0).tolist()

    def train():
        with plait.Graph():
            gradients = plait.grad(table(0).sum() + layer.weight.sum())
        plait.optim.SGD(model.parameters(), lr=1).step(gradients)

    old = table(0).item(), layer.weight.tolist()
    plait.save(Tagger(width=1, seed=1), tmp_path / "other")
    with plait.Batcher(read) as batcher, ThreadPoolExecutor(1) as executor:
        early = executor.submit(batcher, True)
        try:
            assert started.wait(PATIENCE)
            train() if change == "step" else plait.load(model, tmp_path / "other")
            assert batcher(False) == (table(0).item(), layer.weight.tolist()) != old
        finally:
            changed.set()
        assert early.result() == old


def test_draws_do_not_depend_on_who_shared_a_batch():
    def draw(_):
        return plait.uniform(()).item()

    with plait.Batcher(draw, seed=3) as batcher:
        alone = [batcher(n) for n in range(6)]
    assert together(draw, range(5), seed=3)[0] == alone[1:]
    assert alone == plait.map(draw, range(6), seed=3)


def test_a_request_sees_its_callers_context():
    user = contextvars.ContextVar("user")

    def client(number):
        user.set(number)
        return batcher(None)

    with plait.Batcher(lambda _: (add_one(0), user.get())) as batcher:
        assert in_threads(4, client) == [(1, number) for number in range(4)]


def test_an_idle_batcher_holds_no_graph_and_a_dropped_one_no_thread():
    before, used = threading.active_count(), default_pool().stats().used
    batcher = plait.Batcher(add_one, threads=2)
    assert batcher(1) == 2
    wait_until(lambda: default_pool().stats().used <= used)
    del batcher
    wait_until(lambda: threading.active_count() <= before)


def test_a_call_from_its_own_function_is_refused():
    with plait.Batcher(lambda n: batcher(n)) as batcher, pytest.raises(RuntimeError, match="own"):
        batcher(1)


@unsanitized
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_is_told_to_make_its_own_and_an_open_batcher_lets_a_program_exit():
    output = run_script("""
        import os, plait
        batcher = plait.Batcher(abs)
        if os.fork() == 0:
            try:
                batcher(-1)
            except RuntimeError as error:
                batcher.close()
                print("after forking" in str(error), plait.Batcher(abs)(-2))
            os._exit(0)
        os.wait()
        print(batcher(-3))
    """)
    assert output == "True 2\n3\n"


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"function": 3}, TypeError),
        ({"function": asyncio.sleep}, TypeError),
        ({"max_batch": 0}, ValueError),
        ({"max_queue": 0}, ValueError),
        ({"threads": 0}, ValueError),
        ({"pool": "large"}, TypeError),
    ],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error, match=r"\] expected"):
        plait.Batcher(**{"function": abs, **arguments})


def test_a_short_soak():
    soak = runpy.run_path(Path(__file__).with_name("batcher_soak.py"))["soak"]
    before = default_pool().stats().used
    outcomes, used = soak(5000, measure=lambda: default_pool().stats().used)
    assert outcomes["answered"] > 4000 and outcomes["raises"] and outcomes["bad index"]
    assert max(used) - before < 8 << 20

"""One example cannot change another's result, or keep its memory."""

import copy
import threading
import types
import warnings
import weakref
from collections import OrderedDict, deque

import numpy as np
import pytest

import plait
from plait import nn


class Decoder(nn.Module):
    def __call__(self, start):
        self.state, steps = plait.tensor(start) * 1, 0
        while self.state.item() > 1:
            self.state, steps = self.state / 2, steps + 1
        return steps


STARTS, STEPS = [8.0, 2.0, 64.0], [3, 1, 6]


def test_an_example_that_sets_an_attribute_runs_as_in_a_loop():
    decoder = Decoder()
    with pytest.warns(UserWarning, match=r"Decoder\.state is not batched") as said:
        assert plait.map(decoder, STARTS) == STEPS
        assert plait.map(lambda x: plait.map(decoder, [x], batch=1)[0], STARTS) == STEPS
    assert said[0].filename == __file__


def test_a_module_that_the_example_made_costs_no_batching():
    def decode(start):
        return Decoder()(start), (plait.ones(1) * 1).graph

    with warnings.catch_warnings(action="error"):
        steps, graphs = zip(*plait.map(decode, [8.0] * 20), strict=True)
    assert set(steps) == {3} and graphs[0].stats().kernel_calls < 10


@pytest.mark.filterwarnings("ignore:.*not batched")
def test_a_flag_that_one_example_sets_for_a_while_is_its_own():
    model, w = nn.Module(), plait.Parameter(1.0)
    model.scale = 1.0

    def loss(number):
        if number == 1:
            model.scale, w.requires_grad = 5.0, False
        (w * 1).item()
        result = w * model.scale
        if number == 1:
            model.scale, w.requires_grad = 1.0, True
        return result

    losses = plait.map(loss, range(4), grad=True)
    assert [each.item() for each in losses] == [1, 5, 1, 1]
    assert plait.grad(plait.add_n(losses))[w].item() == 3


def test_an_update_that_would_be_lost_raises():
    model = nn.Module()

    def add(x):
        model.total = model.total + (plait.tensor(x) * 1).item()

    model.total = 0
    with pytest.raises(RuntimeError, match=r"changes Module\.total.*local variable"):
        plait.map(add, [1.0, 2.0])
    model.total = 0
    plait.map(add, [1.0, 2.0], batch=1)
    assert model.total == 3


def test_two_threads_cannot_hold_one_attribute():
    model, both = nn.Module(), threading.Barrier(2)

    def keep(number):
        try:
            model.state = number
        finally:
            both.wait(60)

    results = plait.map(keep, range(2), batch=1, threads=2, return_exceptions=True)
    assert {type(each) for each in results} == {type(None), RuntimeError}


def test_pytorchs_modes_stay_with_their_example():
    torch = pytest.importorskip("torch")
    modes = [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), torch.enable_grad]

    def observe(mode):
        with mode():
            (plait.ones(1) * 2).item()
            output = torch.nn.Linear(1, 1)(torch.ones(1))
        return output.requires_grad, output.is_inference(), output.dtype

    wanted = [observe(mode) for mode in modes * 2]
    assert plait.map(observe, modes * 2) == wanted and observe(torch.enable_grad) == wanted[-1]
    both = threading.Barrier(2)

    def seen(_):
        both.wait(60)
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    with torch.no_grad(), torch.autocast("cpu"):
        assert plait.map(seen, range(2), batch=1, threads=2) == [(False, True)] * 2


@pytest.mark.parametrize("bad", ["index", "memory", "raise"])
def test_a_failed_example_gives_its_memory_back(bad):
    pool, x = plait.memory.Pool(max_chunk=1 << 20, limit=16 << 20), plait.ones((4000, 64))

    def score(kind):
        copies = 40 if kind == "memory" else 1
        h = plait.concat([plait.tanh(x + n) for n in range(copies)])
        total = h[h[0].argmax() + (10**6 if kind == "index" else 0)].sum().item()
        if kind == "raise":
            raise ValueError(total)
        return total

    results = plait.map(score, [bad] * 30 + ["good"], batch=1, pool=pool, return_exceptions=True)
    assert all(isinstance(each, Exception) for each in results[:-1])
    assert results[-1] == pytest.approx(64 * np.tanh(1)) and pool.stats().used < 1 << 20


def test_map_with_gradients_joins_the_open_graph_and_keeps_its_own_train():
    w = plait.Parameter(np.ones(8))

    def loss(x):
        return plait.dropout(w * (w.sum() * x).item()).sum()

    with plait.Graph() as graph:
        losses = plait.map(loss, [1.0] * 30, batch=10, threads=2, grad=True)
        assert graph.train and graph.stats().kernel_calls < 15
        assert plait.grad(plait.add_n(losses) + w.sum())[w].tolist() == [241] * 8


def test_a_query_that_all_share_does_not_stop_a_batch_being_cut():
    layer, pool = nn.Linear(128, 128), plait.memory.Pool()
    with plait.Graph(grad=False, pool=pool):
        query = plait.tanh(plait.ones((256, 128)))
        plait.stack([plait.tanh(layer(query + n)).sum() for n in range(200)]).numpy()
    assert pool.stats().peak < 8 << 20


@pytest.mark.filterwarnings("ignore:.*not batched")
def test_a_lasting_change_comes_in_the_order_of_a_loop():
    model = nn.Module()

    def predict(temperature):
        if temperature is not None:
            model.temperature = temperature
        return plait.ones(1).sum().item() / model.temperature

    model.temperature = 1.0
    assert plait.map(predict, [None, 2.0, None, 4.0]) == [1, 0.5, 0.5, 0.25]


@pytest.mark.filterwarnings("ignore:.*not batched")
def test_attributes_that_lose_nothing_are_allowed():
    model = nn.Module()
    model.training, model.calls, model.steps = False, 0, 0

    def count(length):
        model.training, model.steps = False, 0
        for _ in range(length):
            (plait.ones(1) * 2).item()
            model.steps += 1
        model.calls += 1
        model.last = length
        return model.steps

    assert plait.map(count, [3, 1, 2]) == [3, 1, 2] and (model.calls, model.last) == (3, 2)


@pytest.mark.filterwarnings("ignore:.*not batched")
@pytest.mark.parametrize("batch", [1, 4])
def test_an_example_sees_the_weights_that_it_changes(batch):
    w = plait.Parameter([0.0])

    def fitness(noise):
        plait.ones(1).sum().item()
        old = w.numpy()
        if noise:
            w.assign(old + noise)
        result = (w * 1).item()
        if noise:
            w.assign(old)
        return result

    assert plait.map(fitness, [0, 1, 2, 0], batch=batch) == [0, 1, 2, 0]
    assert plait.map(lambda _: w.assign(w.numpy() + 1) or (w * 1).item(), range(3)) == [1, 2, 3]


def test_a_kept_error_leaves_the_inputs_generator_running():
    def records():
        for text in "1", "bad", "3":
            try:
                yield int(text)
            except ValueError as error:
                yield error

    def check(record):
        if isinstance(record, Exception):
            raise record
        return record

    assert list(plait.imap(check, records(), batch=1, return_exceptions=True))[::2] == [1, 3]


def read(x):
    return (plait.tensor(x) * 1).item()


class Halver(nn.Module):
    """It keeps its state in some container, which `put` and `get` change and read."""

    def __init__(self, memory, put, get):
        self.memory, self.put, self.get = memory, put, get

    def __call__(self, start):
        self.put(self.memory, start)
        steps = 0
        while read(self.get(self.memory)) > 1:
            self.put(self.memory, self.get(self.memory) / 2)
            steps += 1
        return steps


@pytest.mark.filterwarnings("ignore:.*not batched")
@pytest.mark.parametrize(
    "memory, put, get",
    [
        ([], list.append, lambda stack: stack[-1]),
        ([0.0] * 1000, list.append, lambda stack: stack[-1]),
        (deque(maxlen=1), deque.append, lambda stack: stack[-1]),
        ({}, lambda table, x: table.update(x=x), lambda table: table["x"]),
        (set(), lambda one, x: one.clear() or one.add(x), max),
        (np.zeros(1), np.ndarray.fill, max),
        (({"a": []},), lambda deep, x: deep[0]["a"].append(x), lambda deep: deep[0]["a"][-1]),
        (types.SimpleNamespace(), lambda one, x: setattr(one, "x", x), lambda one: one.x),
    ],
)
def test_an_example_that_changes_a_container_runs_as_in_a_loop(memory, put, get):
    model = Halver(memory, put, get)
    assert plait.map(model, STARTS) == STEPS
    assert plait.map(lambda x: plait.map(model, [x, x])[1], STARTS) == STEPS
    with plait.Batcher(model) as batcher:
        assert plait.map(batcher, STARTS, batch=1, threads=3) == STEPS


def store(model, x):
    model.chart[-1][-1] = x


def add_in_place(model, x):
    model.chart[-1][-1] += x - model.chart[-1][-1]


def store_through_a_row(model, x):
    chart = model.chart
    row = chart[-1]
    row[-1] = x


def store_in_a_loop(model, x):
    for row in model.chart:
        row[-1] = x


def store_in_a_function(model, x):
    def put(rows, value):
        rows[-1][-1] = value

    put(model.chart, x)


def store_by_a_method(model, x):
    model.chart.fill(x)


def store_by_numpy(model, x):
    np.add(x, 0, out=model.chart)


def large_charts():
    return [np.zeros((100, 100)), [[0.0] * 300], [[0.0] for _ in range(20)], [[0.0]] * 300]


@pytest.mark.filterwarnings("ignore:.*not batched")
@pytest.mark.parametrize(
    "put, chart",
    [
        (put, chart)
        for put in (store, add_in_place, store_through_a_row, store_in_a_loop, store_in_a_function)
        for chart in large_charts()
    ]
    + [(put, np.zeros((100, 100))) for put in (store_by_a_method, store_by_numpy)],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_example_that_overwrites_a_large_container_runs_as_in_a_loop(put, chart, is_nested):
    model = nn.Module()
    model.state = types.SimpleNamespace()
    holder = model.state if is_nested else model
    holder.chart = copy.deepcopy(chart)

    def halvings(x):
        put(holder, x)
        steps = 0
        while read(holder.chart[-1][-1]) > 1:
            put(holder, holder.chart[-1][-1] / 2)
            steps += 1
        return steps

    assert plait.map(halvings, STARTS) == STEPS


def test_a_large_array_that_is_only_read_is_not_copied():
    class Table(np.ndarray):
        def tobytes(self):
            raise AssertionError

    model = nn.Module()
    model.vectors = np.ones((100, 100)).view(Table)

    def total(ids):
        sums, found = 0.0, {}
        for at in range(len(ids)):
            sums += model.vectors[ids[at]].sum() / len(model.vectors)
            found[at] = model.vectors[ids[at]]
        return read(float(sums))

    assert plait.map(total, [[1], [2, 3]]) == [1, 2]


@pytest.mark.filterwarnings("ignore:.*not batched")
def test_a_change_to_a_container_is_hidden_from_earlier_examples():
    model = nn.Module()
    model.seen = {}

    def count(word):
        if word:
            model.seen[word] = True
        read(1.0)
        return len(model.seen)

    assert plait.map(count, ["", "", "a", "", "b", "a"]) == [0, 0, 1, 1, 2, 2]


@pytest.mark.filterwarnings("ignore:.*not batched")
def test_changes_that_cannot_be_put_in_order_raise():
    model = nn.Module()
    model.log, model.scale = [], 1.0

    def late(reads):
        model.log.append([read(1.0) for _ in range(reads)])

    def stale(scale):
        before = model.scale
        read(1.0)
        if scale:
            model.scale = scale
        return before

    for function, examples in (late, [2, 1]), (stale, [2.0, None]):
        with pytest.raises(RuntimeError, match=r"changes Module\.(log|scale).*local variable"):
            plait.map(function, examples)


def test_another_threads_change_is_not_taken_for_an_examples():
    model, unrelated = nn.Module(), Halver([], list.append, lambda stack: stack[-1])
    model.words, model.losses = {"a": 1.0}, []
    asked, done = threading.Semaphore(0), threading.Semaphore(0)

    def train():
        for step in range(4):
            asked.acquire(timeout=60)
            model.words[step], _, _ = step, model.losses.append(step), unrelated(2.0)
            done.release()

    def predict(word):
        asked.release(), done.acquire(timeout=60)
        return read(model.words[word])

    trainer = threading.Thread(target=train)
    trainer.start()
    with warnings.catch_warnings(action="error"):
        assert plait.map(predict, "aaaa") == [1] * 4
    trainer.join()
    assert model.losses == [0, 1, 2, 3]


def test_a_container_that_another_thread_keeps_changing_stops_no_map():
    model, stop = nn.Module(), threading.Event()
    model.recent, model.seen = deque(range(200), maxlen=200), set(range(200))

    def log():
        while not stop.is_set():
            model.recent.append(0), model.seen.add(-1), model.seen.remove(-1)

    (thread := threading.Thread(target=log)).start()
    try:
        assert [plait.map(read, [1.0, 2.0]) for _ in range(50)] == [[1, 2]] * 50
    finally:
        stop.set(), thread.join()


def test_a_dead_proxy_beside_a_large_container_stops_no_map():
    model, log = nn.Module(), threading.Event()
    model.words, model.logs = list(range(300)), [weakref.proxy(log)]
    del log
    assert plait.map(lambda at: read(model.words[at]), [1, 2]) == [1, 2]


def test_a_batcher_whose_thread_fails_tells_its_callers(monkeypatch):
    def fail(self):
        raise MemoryError

    monkeypatch.setattr("plait.engine._isolation.containers.Watch.refresh", fail)
    with plait.Batcher(read) as batcher:
        with pytest.raises(MemoryError):
            batcher(1.0, timeout=60)
        with pytest.raises(RuntimeError, match="closed"):
            batcher(1.0, timeout=60)


def test_containers_that_no_example_changes_cost_no_batching():
    model = nn.Module()
    model.recent, model.weights = OrderedDict(a=1.0, b=2.0), [plait.ones(2), np.ones(2)]
    model.recent.move_to_end("a")
    with warnings.catch_warnings(action="error"):
        assert plait.map(lambda key: read(model.recent[key]), "abab") == [1, 2, 1, 2]

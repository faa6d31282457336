import asyncio
import gc
import itertools
import queue
import threading
import time
import weakref

import pytest
from concurrency import PATIENCE, in_threads, run_script, unsanitized

import plait
from plait import nn
from plait.engine.internal import current_example
from plait.memory import Pool
from plait.parallel.internal import streams_are_waiting


def add_one(n):
    return (plait.tensor(n) + 1).item()


def count(limit):
    for n in itertools.count() if limit is None else range(limit):
        yield add_one(n)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def started_together(batcher, requests):
    """The streams of a batcher whose function calls its argument, which start in one round."""
    held, opened = threading.Event(), threading.Event()
    holder = batcher.stream(lambda: iter([held.set(), opened.wait(PATIENCE)]))
    assert held.wait(PATIENCE)
    streams = [batcher.stream(request) for request in requests]
    opened.set()
    assert list(holder) == [None, True]
    return streams


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_and_tasks_get_every_piece_in_order(threads):
    lengths = [0, 1, 64, 65, 200]

    async def read(length):
        return [piece async for piece in batcher.astream(length)]

    async def read_all():
        return await asyncio.gather(*map(read, lengths))

    def client(number):
        if number % 2:
            return asyncio.run(read_all())
        return [list(stream) for stream in list(map(batcher.stream, lengths))]

    with plait.Batcher(count, max_batch=3, threads=threads) as batcher:
        assert in_threads(4, client) == [[list(range(1, n + 1)) for n in lengths]] * 4
    assert batcher.stats()[:6] == (0, 0, 20, 0, 0, 0) and batcher.stats().largest_batch <= 3


def test_a_piece_arrives_at_once_and_an_error_after_the_pieces():
    def function(seen):
        yield 1
        assert seen.wait(PATIENCE)
        yield 2
        raise KeyError("late")

    async def main():
        stream = batcher.astream(seen := threading.Event())
        assert await anext(stream) == 1
        seen.set()
        assert await anext(stream) == 2
        with pytest.raises(KeyError):
            await anext(stream)
        assert await anext(stream, "over") == "over"

    with plait.Batcher(function) as batcher:
        asyncio.run(main())
        stream = batcher.stream(seen := threading.Event())
        assert (next(stream), seen.set(), next(stream)) == (1, None, 2)
        with pytest.raises(KeyError):
            next(stream)
        assert list(stream) == []


@pytest.mark.parametrize("piece", [add_one, lambda n: n + 1], ids=["reads", "never reads"])
def test_a_slow_reader_holds_up_neither_the_batch_nor_closing(piece):
    made = []

    def function(limit):
        for n in range(limit):
            made.append(limit)
            yield piece(n)

    with plait.Batcher(function, max_batch=1) as batcher:
        slow = batcher.stream(500)
        assert list(batcher.stream(3, timeout=PATIENCE)) == [1, 2, 3]
    assert made.count(500) == 64
    assert list(slow) == list(range(1, 501))
    wait_until(lambda: not any(thread.is_alive() for thread in batcher._queue.threads))


@pytest.mark.parametrize("way", ["close", "drop", "drop unread", "timeout", "cancel", "aclose"])
@pytest.mark.parametrize("flows", [True, False])
def test_a_reader_that_leaves_frees_its_generator_and_its_memory(way, flows):
    pool, started, closed = Pool(), threading.Event(), threading.Event()

    def function(is_large):
        try:
            held = plait.ones(1 << 18 if is_large else 1) * add_one(0)
            while True:
                value = held[0].item() + add_one(0)
                if is_large:
                    started.set()
                if flows or not is_large:
                    yield value
        finally:
            closed.set()

    async def leave():
        stream = batcher.astream(True)
        assert await asyncio.to_thread(started.wait, PATIENCE)
        if way == "aclose":
            await stream.aclose()
            return stream
        task = asyncio.create_task(anext(stream))
        await asyncio.sleep(0)
        return task.cancel() and stream  # One that has its piece already is dropped.

    with plait.Batcher(function, pool=pool) as batcher:
        bystander = batcher.stream(False)  # It keeps the graph alive.
        if way in ("cancel", "aclose"):
            stream = asyncio.run(leave())
        else:
            stream = batcher.stream(True, timeout=0.02 if way == "timeout" else None)
            assert started.wait(PATIENCE) and pool.stats().used > 1 << 20
            if way == "timeout" and not flows:
                with pytest.raises(TimeoutError):
                    next(stream)
            elif way.startswith("drop"):
                assert way == "drop unread" or not flows or next(stream) == 2
                del stream
            else:
                stream.close()
                assert list(stream) == []
        assert closed.wait(PATIENCE)
        wait_until(lambda: pool.stats().used < 1 << 19)
        assert list(itertools.islice(bystander, 200)) == [2] * 200


def test_a_stream_keeps_its_weights_while_it_waits_for_its_reader():
    weight = plait.Parameter([1.0])

    def function(_):
        while True:
            yield (weight + 0).item()

    with plait.Batcher(function) as batcher:
        assert next(early := batcher.stream(None)) == 1
        weight.assign([2.0])
        late = batcher.stream(None)
        assert list(itertools.islice(zip(early, late, strict=True), 300)) == [(1, 2)] * 300


def test_streams_that_set_an_attribute_give_what_a_loop_gives():
    model = nn.Module()

    def function(first):
        model.state = first
        for _ in range(100):
            model.state = add_one(model.state)
            yield model.state

    with plait.Batcher(function, max_batch=1) as batcher:
        first, second = batcher.stream(0), batcher.stream(1000)
        assert (list(second), list(first)) == (list(range(1001, 1101)), list(range(1, 101)))


def test_long_turns_share_a_budget_while_streams_keep_their_pace():
    layer, log, asked = nn.Linear(256, 256), [], []

    def decode():
        for _ in range(40):
            log.append("token")
            yield layer(plait.ones(256))[0].item()

    def prompt():
        for _ in range(3):
            log.append("piece")
            asked.append(streams_are_waiting())
            layer(plait.ones((300, 256)))[0, 0].item()
        yield "ready"

    def arrive():
        yield add_one(0)
        # They all arrive during one turn.
        with_thread = threading.Thread(
            target=lambda: late.extend(map(batcher.stream, [prompt] * 6))
        )
        with_thread.start(), with_thread.join()

    late = []
    with plait.Batcher(lambda request: request()) as batcher:
        streams = started_together(batcher, [decode, arrive])
        assert [len(list(stream)) for stream in streams] == [40, 1]
        assert [list(stream) for stream in late] == [["ready"]] * 6
        assert all(asked)
        assert list(batcher.stream(prompt)) == ["ready"] and not any(asked[-3:])
    between = [len(list(run)) for kind, run in itertools.groupby(log[:-3]) if kind == "piece"]
    assert sum(between) == 18 and max(between) == 2


@pytest.mark.parametrize("place", [0, 4])
def test_the_stream_that_outgrows_the_pool_fails_alone(place):
    def grow(floats, steps):
        def function():
            held = []
            for n in range(steps):
                held.append(plait.tensor(n) + plait.ones(floats))
                yield held[-1][0].item()
                held = held if floats > 1 << 14 else held[-3:]

        return function

    pool = Pool(max_chunk=1 << 20, limit=2 << 20)
    requests = [grow(1 << 14, 60)] * 4
    requests.insert(place, grow((1 << 14) + 16, 10_000))
    with plait.Batcher(lambda request: request(), pool=pool) as batcher:
        streams = started_together(batcher, requests)
        with pytest.raises(MemoryError) as kept:
            list(streams.pop(place))
        assert [list(stream) for stream in streams] == [list(range(1, 61))] * 4
    assert pool.stats().used < 1 << 18, kept


def test_so_it_does_if_memory_is_taken_as_work_is_recorded():
    pool = Pool(max_chunk=1 << 16, limit=1 << 20)

    class Page:
        __module__, nbytes = "plait.pages", 1 << 16

        def __init__(self):
            try:
                self.block = pool.alloc(self.nbytes)
            except MemoryError:
                current_example().wait_for_memory()
                self.block = pool.alloc(self.nbytes)

    def grow(pages_in_a_turn):
        held = []
        for n in range(5):
            held += [Page() for _ in range(pages_in_a_turn)]
            yield add_one(n)

    with plait.Batcher(lambda request: request()) as batcher:
        small, large = started_together(batcher, [lambda: grow(1), lambda: grow(7)])
        assert list(small) == [1, 2, 3, 4, 5]
        with pytest.raises(MemoryError):
            list(large)


def test_memory_stays_flat_over_a_long_stream():
    pool, layer = Pool(), nn.Linear(16, 16)

    def function(_):
        state = plait.ones(16)
        for n in itertools.count():
            state = plait.tanh(layer(state) + n)
            yield state[0].item(), pool.stats().used, state._graph._length()

    with plait.Batcher(function, pool=pool) as batcher:
        _, used, nodes = zip(*itertools.islice(batcher.stream(None), 6000), strict=True)
    assert max(used[3000:]) <= max(used[:3000]) and max(nodes) < 2000


def test_an_argument_and_a_result_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        (result,) = plait.map(lambda each: each, [threading.Event()])
        gone, result = weakref.ref(result), None
        assert gone() is None
        with plait.Batcher(lambda each: iter([each])) as batcher:
            gone = weakref.ref(next(batcher.stream(threading.Event())))
        assert gone() is None
    finally:
        gc.enable()


def test_the_wrong_kind_of_function_and_a_full_queue_are_refused():
    async def asynchronous(_):
        yield

    with pytest.raises(TypeError, match="async"):
        plait.Batcher(asynchronous)
    with plait.Batcher(count) as batcher, pytest.raises(TypeError, match=r"batcher\.stream"):
        batcher(3)
    with plait.Batcher(str) as batcher, pytest.raises(TypeError, match="function that yields"):
        next(batcher.stream(3))
    opened = threading.Event()
    with plait.Batcher(lambda _: iter([opened.wait()]), max_batch=1, max_queue=1) as batcher:
        with pytest.raises(queue.Full):
            _ = [batcher.astream(None) for _ in range(3)]
        opened.set()


@unsanitized
def test_a_program_may_exit_in_mid_stream():
    output = run_script("""
        import plait
        def function(_):
            try:
                while True:
                    yield (plait.ones(1) + 1).item()
            finally:
                print("closed")
        stream = plait.Batcher(function).stream(None)
        print(next(stream), flush=True)
    """)
    assert output == "2.0\nclosed\n"

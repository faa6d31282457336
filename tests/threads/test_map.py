import contextvars
import itertools
import signal
import threading

import numpy as np
import pytest
from concurrency import PATIENCE, Tagger, sentences, start_script

import plait


def decode(model, words):
    """Greedy, so that each step needs the value of the one before."""
    state, word, output = None, words[0], []
    for _ in words:
        state = model.lstm.cells[0](model.embed(word), state)
        word = model.head(state[0]).argmax().item()
        output.append(word)
    return output


@pytest.mark.parametrize(("batch", "threads"), [(1, 1), (7, 1), (16, 4), (1000, 3)])
def test_it_gives_what_a_loop_gives(batch, threads):
    model, examples = Tagger(), sentences(100)
    found = plait.map(lambda x: decode(model, x), iter(examples), batch=batch, threads=threads)
    assert found == [decode(model, words) for words in examples]


def test_reads_are_served_in_batches():
    sizes = []
    counted = plait.custom_op(lambda x: sizes.append(len(x)) or x, shape=lambda shape: shape)

    def count_down(number):
        x = plait.tensor(float(number))
        while (x := counted(x - 1)).item() > 0:
            pass

    plait.map(count_down, [3, 1, 2, 3, 2], batch=4)
    assert sizes == [4, 3, 2, 1, 1]


def test_threads_run_batches_at_once():
    barrier = threading.Barrier(3)
    assert sorted(plait.map(lambda _: barrier.wait(PATIENCE), "abc", batch=1, threads=3)) == [
        0,
        1,
        2,
    ]


def test_no_examples_give_no_results():
    assert plait.map(print, [], threads=2) == []


def test_dropout_and_gradients_are_off_unless_asked_for():
    weight = plait.Parameter(np.ones(50))

    def total(_):
        return plait.dropout(weight).sum()

    (plain,), (trained,) = plait.map(total, [0]), plait.map(total, [0], train=True, grad=True)
    assert plain.item() == 50 and set(plait.grad(trained)[weight].tolist()) == {0, 2}
    with pytest.raises(RuntimeError, match="grad=False"):
        plait.grad(plain)


def test_draws_depend_on_the_example_and_not_on_batches_or_threads():
    def draw(_):
        return [plait.uniform(()).item() for _ in range(2)]

    alone = plait.map(draw, range(20), batch=1, seed=5)
    assert plait.map(draw, range(20), batch=6, threads=3, seed=5) == alone
    assert len(set(itertools.chain(*alone))) == 40


def test_maps_nest_and_examples_see_the_callers_context():
    factor = contextvars.ContextVar("factor")
    factor.set(10)

    def outer(n):
        x = plait.tensor(n) * factor.get()
        return plait.map(lambda m: (plait.tensor(m) + x.item()).item(), range(2))

    assert plait.map(outer, range(3), batch=2, threads=2) == [[0, 1], [10, 11], [20, 21]]


@pytest.mark.parametrize("threads", [1, 3])
def test_an_exception_names_its_example_and_leaves_nothing_parked(threads):
    started, unwound, before = [], [], threading.active_count()

    def example(number):
        started.append(number)
        try:
            for turn in range(3):
                (plait.tensor(turn) + 1).item()
                if number == 21:
                    raise KeyError("no such word")
        finally:
            unwound.append(number)

    with pytest.raises(KeyError, match="no such word") as caught:
        plait.map(example, itertools.count(), batch=8, threads=threads)
    assert caught.value.__notes__ == ["[map] in example 21: 21"]
    assert sorted(started) == sorted(unwound) and threading.active_count() == before


def test_an_error_in_a_batched_kernel_reaches_only_its_own_example():
    table = plait.nn.Embedding(3, 2)

    def look_up(index):
        return table(plait.tensor(index) + 0).tolist()

    def look_up_or_none(index):
        try:
            return look_up(index)
        except IndexError:
            return None

    rows = table.weight.tolist()
    assert plait.map(look_up_or_none, [0, 7, 2]) == [rows[0], None, rows[2]]
    with pytest.raises(IndexError) as caught:
        plait.map(look_up, [0, 7, 2])
    assert caught.value.__notes__ == ["[map] in example 1: 7"]


def test_an_error_in_the_examples_themselves_is_raised():
    with pytest.raises(ZeroDivisionError):
        plait.map(abs, (1 / n for n in range(5, -1, -1)), batch=2, threads=2)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"function": 3}, TypeError),
        ({"examples": 3}, TypeError),
        ({"batch": 0}, ValueError),
        ({"batch": 1.5}, TypeError),
        ({"threads": 0}, ValueError),
        ({"threads": 10**6}, ValueError),
    ],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error, match=r"\[map\] expected"):
        plait.map(**{"function": abs, "examples": [1], **arguments})


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_it(threads):
    process = start_script(f"""
        import os, signal, threading, plait
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def for_ever(number):
            x = plait.tensor(0.0)
            while True:
                if (x := x + 1).item() == 10 and number == 0:
                    os.write(1, b"running\\n")
        try:
            plait.map(for_ever, range(100), batch=4, threads={threads})
        except KeyboardInterrupt:
            print(threading.active_count(), plait.map(abs, [-1]))
    """)
    try:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE) == ("1 [1]\n", "")
    finally:
        process.kill()

import contextvars
import itertools
import signal
import sys
import threading
import warnings

import numpy as np
import pytest
from concurrency import PATIENCE, Tagger, in_threads, run_script, sentences, start_script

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


def test_reads_are_batched_and_the_next_example_takes_a_free_place():
    sizes = []
    counted = plait.custom_op(lambda x: sizes.append(len(x)) or x, shape=lambda shape: shape)

    def count_down(number):
        x = plait.tensor(float(number))
        while (x := counted(x - 1)).item() > 0:
            pass

    plait.map(count_down, [3, 1, 2, 3, 2], batch=4)
    assert sizes == [4, 4, 3]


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
        ({"progress": "yes"}, TypeError),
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


def counting(sizes):
    """An identity that notes the size of each batch."""
    return plait.custom_op(lambda x: sizes.append(len(x)) or x, shape=lambda shape: shape)


def test_a_long_example_holds_nobody_up():
    ended = []

    def count(steps):
        for step in range(steps):
            (plait.tensor(step) + 1).item()
        ended.append(steps)
        return steps

    examples = [100] + [2] * 40
    assert plait.map(count, examples, batch=2) == examples
    assert ended[-1] == 100


def test_examples_that_never_read_are_still_computed_a_batch_at_a_time():
    counted = counting(sizes := [])
    results = plait.map(lambda n: counted(plait.tensor(float(n))), range(10), batch=4)
    assert sizes == [4, 4, 2] and [x.item() for x in results] == list(range(10))


@pytest.mark.parametrize("threads", [1, 3])
def test_exceptions_can_be_results(threads):
    def invert(n):
        return 1 / (plait.tensor(n) % 3).item() if n != 4 else next(iter([]))

    results = plait.map(invert, range(6), batch=2, threads=threads, return_exceptions=True)
    assert [results[n] for n in (1, 2, 5)] == [1, 0.5, 0.5]
    assert [type(results[n]) for n in (0, 3, 4)] == [ZeroDivisionError] * 2 + [StopIteration]
    assert results[3].__notes__ == ["[map] in example 3: 3"]
    with pytest.raises(StopIteration):
        plait.map(invert, [4], threads=threads)
    with pytest.raises(SystemExit):
        plait.map(sys.exit, [1], threads=threads, return_exceptions=True)


@pytest.mark.parametrize("threads", [1, 3])
def test_progress_counts_each_example_on_the_calling_thread(threads):
    seen = []
    plait.map(
        lambda n: (plait.tensor(n) + 1).item(),
        range(50),
        batch=4,
        threads=threads,
        progress=lambda done: seen.append((done, threading.get_ident())),
    )
    assert seen == [(done, threading.get_ident()) for done in range(1, 51)]


def test_the_progress_bar_is_drawn_on_standard_error(capsys):
    assert plait.map(abs, range(-3, 0), progress=True) == [3, 2, 1]
    drawn = capsys.readouterr()
    assert "3/3" in drawn.err and drawn.out == ""


def test_a_graph_inside_an_example_gets_a_warning_unless_there_is_no_batch():
    def predict(n):
        with plait.Graph(train=False, grad=False):
            return (plait.tensor(n) + 1).item()

    with pytest.warns(UserWarning, match="not batched with the other examples") as caught:
        assert plait.map(predict, range(3)) == [1, 2, 3]
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="inner map"):
        plait.map(lambda n: plait.map(abs, [n], train=True), range(3))
    with warnings.catch_warnings(action="error"):
        assert plait.map(predict, range(3), batch=1) == [1, 2, 3]


def test_inner_maps_batch_with_each_other():
    counted = counting(sizes := [])

    def inner(x):
        return counted(counted(plait.tensor(x)).item() + plait.ones(())).item()

    with warnings.catch_warnings(action="error"):
        found = plait.map(lambda n: plait.map(inner, [n, 10.0 * n]), [1.0, 2.0, 3.0])
    assert found == [[2, 11], [3, 21], [4, 31]] and sizes == [6, 6]


def test_gradients_over_several_batches_name_the_fix_and_it_works():
    weight = plait.Parameter(1.0)
    losses = plait.map(lambda _: weight * 1.0, range(5), batch=2, grad=True)
    for combine in (plait.add_n, lambda outputs: plait.vjp(outputs, [1.0] * 5)):
        with pytest.raises(RuntimeError, match=r"every 2 examples.*inside `with") as caught:
            combine(losses)
        assert "constant" not in str(caught.value)
    parts = [plait.grad(plait.add_n(losses[at : at + 2])) for at in (0, 2, 4)]
    assert sum(parts)[weight].item() == 5
    losses = plait.map(lambda _: weight * 1.0, range(5), batch=5, grad=True, threads=2)
    assert plait.grad(plait.add_n(losses))[weight].item() == 5


def test_an_example_keeps_its_weights_and_a_later_one_sees_a_step():
    weight = plait.Parameter(0.0)
    optimizer = plait.optim.SGD([weight], lr=1)

    def watch(reads):
        seen = {(weight + 0).item() for _ in range(reads)}
        if reads == 1:
            optimizer.step(plait.Gradients({weight: -1.0}))
        return seen

    assert plait.map(watch, [9, 1, 1, 2], batch=2) == [{0}, {0}, {1}, {2}]


def test_a_batch_is_cut_when_its_values_outgrow_the_cache_but_not_when_its_weights_do():
    def sizes_with(layer, x):
        counted = counting(sizes := [])
        found = plait.map(lambda n: counted(layer(x * n)).numpy(), range(64))
        np.testing.assert_allclose(found[-1], layer(x * 63).numpy(), rtol=1e-3, atol=1e-3)
        return sizes

    assert max(sizes_with(plait.nn.Linear(32, 32), plait.ones((200, 32)))) <= 8
    assert sizes_with(plait.nn.Linear(1500, 1500), plait.ones(1500)) == [64]


@pytest.mark.parametrize("threads", [1, 3])
def test_imap_gives_what_map_gives(threads):
    model, examples = Tagger(), sentences(100)

    def sample(words):
        return decode(model, words), plait.uniform(()).item()

    found = plait.imap(sample, iter(examples), batch=7, threads=threads, seed=1)
    assert list(found) == plait.map(sample, examples, seed=1)


@pytest.mark.parametrize("threads", [1, 3])
def test_imap_reads_an_endless_stream_a_bounded_way_ahead(threads):
    taken, running, before = itertools.count(), set(), threading.active_count()

    def example(number):
        running.add(number)
        try:
            for step in range(2000 if number == 0 else 2):
                (plait.tensor(step) + 1).item()
            return number
        finally:
            running.remove(number)

    results = plait.imap(example, taken, batch=2, threads=threads)
    assert list(itertools.islice(results, 5)) == list(range(5))
    results.close()
    assert next(taken) <= 5 + 32 * 2 * threads
    assert not running and threading.active_count() == before


@pytest.mark.parametrize("threads", [1, 3])
def test_imap_raises_an_error_in_its_turn(threads):
    def slow_start(n):
        for step in range(20 if n == 5 else 1):
            (plait.tensor(step) + 1).item()
        return 1 // (n != 0) * n

    for examples in (range(5, -9, -1), (n * n // n for n in range(5, -9, -1))):
        results = []
        with pytest.raises(ZeroDivisionError):
            results.extend(plait.imap(slow_start, examples, batch=4, threads=threads))
        assert results == [5, 4, 3, 2, 1]


def test_imap_checks_its_arguments_at_once_and_its_thread_later():
    with pytest.raises(ValueError, match=r"\[imap\] expected a batch size"):
        plait.imap(abs, [], batch=0)
    results = plait.imap(lambda n: (plait.tensor(n) + 1).item(), range(100), batch=2)
    assert next(results) == 1
    with pytest.raises(RuntimeError, match="one thread"):
        in_threads(1, lambda _: list(results))


def test_a_program_can_exit_with_a_stream_half_read():
    output = run_script("""
        import itertools, plait
        results = plait.imap(lambda n: (plait.tensor(n) + 1).item(), itertools.count(), threads=3)
        print(next(results))
    """)
    assert output == "1\n"


def test_a_batch_may_be_of_any_size():
    assert plait.map(str, [1], batch=2**63) == list(plait.imap(str, [1], batch=2**63)) == ["1"]


def test_tensors_of_far_apart_examples_name_the_fix():
    with pytest.raises(RuntimeError, match="return their values"):
        plait.stack(plait.map(plait.nn.Linear(1, 1), [[1.0]] * 200, batch=2))

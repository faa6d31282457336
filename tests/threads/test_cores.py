"""Large kernels spread over idle cores, and over no others."""

import os

import numpy as np
import pytest
from concurrency import in_threads, on_linux, run_script, unsanitized

import plait

several_cores = pytest.mark.skipif(plait.get_num_threads() < 2, reason="needs two cores")

# Workers start when a kernel first wants them, so the process's thread count shows their use.
PRELUDE = """
        import os, threading, time, numpy, plait
        cores, square = plait.get_num_threads(), plait.tensor(numpy.ones((512, 512)))
        def workers_started_by(work):
            before = len(os.listdir("/proc/self/task"))
            work()
            return len(os.listdir("/proc/self/task")) - before
        def large():
            assert (square @ square).numpy().min() == 512
"""


@on_linux
@unsanitized
@several_cores
def test_only_large_kernels_spread_and_only_within_the_limit_and_the_affinity():
    run_script(f"""{PRELUDE}
        assert workers_started_by(lambda: square[:2, :9] @ square[:9]) == 0
        plait.set_num_threads(1)
        assert workers_started_by(large) == 0
        plait.set_num_threads(1000)
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(allowed)])
        assert plait.get_num_threads() == 1 and workers_started_by(large) == 0
        os.sched_setaffinity(0, allowed)
        assert 0 < workers_started_by(large) < cores
    """)


@on_linux
@unsanitized
@several_cores
def test_a_core_is_left_alone_for_as_long_as_another_thread_evaluates_on_it():
    run_script(f"""{PRELUDE}
        plait.set_num_threads(2)
        inside, leave = threading.Event(), threading.Event()
        def slow(x):
            inside.set()
            leave.wait()
            return x
        other = threading.Thread(target=plait.custom_op(slow, shape=lambda s: s), args=[1.0])
        other.daemon = True
        other.start()
        inside.wait()
        time.sleep(0.3)
        assert workers_started_by(large) == 0
        leave.set()
        other.join()
        time.sleep(0.3)
        assert workers_started_by(large) == 1
    """)


@several_cores
def test_spreading_changes_no_bit_of_the_result():
    def train(threads):
        plait.set_num_threads(threads)
        plait.seed(0)
        layer, x = plait.nn.Linear(800, 700), np.random.default_rng(0).normal(size=(200, 800))
        optimizer = plait.optim.Adam(layer.parameters())
        for _ in range(3):
            with plait.Graph():
                optimizer.step(plait.grad(plait.tanh(layer(x)).sum()))
        return layer.weight.numpy()

    try:
        np.testing.assert_array_equal(train(1), train(os.cpu_count()))
    finally:
        plait.set_num_threads(None)


def recurrent(layer, x):
    """Each weight gradient is computed in several parts, while backward goes on."""
    for _ in range(12):
        x = plait.tanh(layer(x))
    return x


def also_used_elementwise(layer, x):
    for _ in range(6):
        x = plait.tanh(layer(x) * layer.weight[:1]) + (layer.weight * layer.weight).sum(0)
    return x


def tied_to_a_table(layer, x):
    for step in range(6):
        x = plait.tanh(layer(x) @ layer.weight.T) + layer.weight[np.arange(len(x)) // (step + 1)]
    return x


def multiplied_by_itself(layer, x):
    return plait.tanh(layer(layer(x))) @ layer(layer.weight)


def scored_by_one_column(layer, x):
    return plait.tanh(layer(x)) @ layer.bias


@several_cores
@pytest.mark.parametrize(
    "model",
    [recurrent, also_used_elementwise, tied_to_a_table, multiplied_by_itself, scored_by_one_column],
)
def test_weight_gradients_on_another_core_change_no_bit(model):
    layer = plait.nn.Linear(256, 256)
    x = plait.tensor(np.random.default_rng(0).normal(size=(200, 256)))

    def gradient(threads):
        plait.set_num_threads(threads)
        with plait.Graph():
            return plait.grad(model(layer, x).sum())[layer.weight].numpy()

    try:
        alone = gradient(1)
        for _ in range(5):
            np.testing.assert_array_equal(gradient(os.cpu_count()), alone)
    finally:
        plait.set_num_threads(None)


def test_a_backward_pass_that_fails_leaves_nothing_running():
    def refuse(*_):
        raise ZeroDivisionError

    failing = plait.custom_op(lambda x: x, refuse, shape=lambda shape: shape)
    layer, x = plait.nn.Linear(256, 256), plait.tensor(np.ones((300, 256)))
    with plait.Graph():
        expected = plait.grad(recurrent(layer, x).sum())[layer.weight].numpy()
    with plait.Graph():
        with pytest.raises(ZeroDivisionError):
            plait.grad(recurrent(layer, failing(layer(x))).sum())
        got = plait.grad(recurrent(layer, x).sum())[layer.weight].numpy()
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_large_kernels_from_many_threads_are_right():
    def work(thread):
        square = plait.tensor(np.full((256, 256), thread + 1.0))
        return {x for _ in range(5) for x in np.unique(square @ square)}

    assert in_threads(4, work) == [{256}, {4 * 256}, {9 * 256}, {16 * 256}]


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError)])
def test_a_bad_count_is_refused(count, error):
    with pytest.raises(error, match=r"\[set_num_threads\] expected"):
        plait.set_num_threads(count)

"""Forks, multiprocessing and exits, each in a process of its own."""

import pickle
import sysconfig

import pytest
from concurrency import Tagger, run_script, same_weights, sentences


def test_a_model_and_its_weights_survive_pickling():
    model = Tagger()
    twin = pickle.loads(pickle.dumps(model))
    assert same_weights(twin.state_dict(), model.state_dict())
    assert (twin.scores(sentences(5)) == model.scores(sentences(5))).all()


def test_forking_while_other_threads_compute_and_step():
    output = run_script("""
        import os, signal, threading, numpy, plait
        layers = [plait.Parameter(numpy.zeros((256, 256))) for _ in range(3)]
        optimizer, done = plait.optim.SGD(layers, lr=1), threading.Event()
        def step():
            with plait.Graph():
                optimizer.step(plait.grad(-plait.add_n([layer.sum() for layer in layers])))
        def count():
            with plait.Graph(grad=False):
                mean = numpy.full((80, 256), 1 / 256)
                (seen,) = numpy.unique(plait.stack([mean @ layer for layer in layers]))
            return seen
        def repeat(work):
            while not done.is_set():
                work()
        count()  # The kernels' own threads exist too.
        jobs = [step, step, count]
        threads = [threading.Thread(target=repeat, args=[job], daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        for _ in range(15):
            if (child := os.fork()) == 0:
                signal.alarm(100)
                before = count()
                step()
                os._exit(int(count() != before + 1))
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        for thread in threads:
            thread.join()
        print(count(), optimizer.steps)
    """)
    count, steps = map(float, output.split())
    assert count == steps > 0


def test_a_graph_that_another_thread_was_evaluating_at_the_fork_says_so():
    output = run_script("""
        import os, threading, plait
        inside, leave = threading.Event(), threading.Event()
        def slow(x):
            inside.set()
            leave.wait()
            return x
        with plait.Graph():
            value = plait.custom_op(slow, shape=lambda shape: shape)(2.0)
        threading.Thread(target=value.item).start()
        inside.wait()
        if os.fork() == 0:
            try:
                value.item()
            except RuntimeError as error:
                print(error)
            os._exit(0)
        os.wait()
        leave.set()
        print(value.item())
    """)
    assert output == "[read] another thread was using this graph when the process forked\n2.0\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_after_use(method):
    run_script(f"""
        import multiprocessing, numpy, plait
        from concurrency import Tagger, sentences
        model, batches = Tagger(width=128), [sentences(64, seed) for seed in range(4)]
        expected = plait.map(model.scores, batches, batch=1, threads=2)
        pool = multiprocessing.get_context({method!r}).Pool(1)
        numpy.testing.assert_allclose(pool.map(model.scores, batches), expected, atol=1e-5)
        pool.close()
        pool.join()
    """)


@pytest.mark.parametrize("attempt", range(2))
def test_daemon_threads_at_work_do_not_spoil_the_exit(attempt):
    run_script("""
        import threading, time, plait
        from concurrency import Tagger, sentences
        model, batch = Tagger(width=128), sentences(32)
        optimizer = plait.optim.Adam(model.parameters())
        napping = plait.custom_op(lambda x: time.sleep(0.001) or x, shape=lambda shape: shape)
        def train():
            with plait.Graph():
                optimizer.step(plait.grad(model.loss(batch)))
        def repeat(work, started):
            while True:
                work()
                started.set()
        for work in (
            train,
            lambda: model.scores(batch),
            lambda: napping(1.0),
            lambda: plait.map(lambda words: model(words).tolist(), batch),
        ):
            started = threading.Event()
            threading.Thread(target=repeat, args=[work, started], daemon=True).start()
            started.wait()
    """)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_the_gil_stays_off(tmp_path):
    run_script(f"""
        import sys, plait, plait.dynet, plait.optim
        plait.map(lambda x: (plait.tensor(x) + 1).item(), range(4), threads=2)
        plait.save(plait.nn.Linear(2, 2), {str(tmp_path / "model.safetensors")!r})
        assert not sys._is_gil_enabled()
    """)

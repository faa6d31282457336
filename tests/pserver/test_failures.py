"""Time-outs, signals, stops and a lack of memory: each accepted push counts once, and whole."""

import contextlib
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import plait
from plait.pserver import Optimizer, ServerError

# The tests that set timers of their own keep the time limit off SIGALRM.
pytestmark = pytest.mark.timeout(240, method="thread")


@contextlib.contextmanager
def signal_after(seconds, handler):
    armed = [True]
    before = signal.signal(signal.SIGALRM, lambda *_: armed and armed.pop() and handler())
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        armed.clear()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def ctrl_c():
    raise KeyboardInterrupt


def pause(server):
    os.kill(server.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, server.pid, os.WSTOPPED)


@pytest.mark.parametrize(
    ("job", "transport"),
    [
        *itertools.product(["one-shard", "three-shards"], ["socket", "shared-memory"]),
        ("replicas-async", "shared-memory"),
    ],
)
def test_random_operations_agree_with_a_plain_model(job, transport):
    script = Path(__file__).with_name("random_operations.py")
    subprocess.run([sys.executable, script, job, "100", "--transport", transport], check=True)


@pytest.mark.parametrize("size", [1, 1 << 22])
def test_a_push_that_counts_while_its_shard_is_silent_arrives_once(pserver, size):
    server = pserver()
    client = pserver.connect(server)
    w, gradient = client.dense("w", np.zeros(size), lr=1), np.ones(size, np.float32)
    pause(server)
    with pytest.raises(KeyboardInterrupt), signal_after(0.3, ctrl_c):
        w.push(gradient)
    gradient[...], step = 100, client.step
    os.kill(server.pid, signal.SIGCONT)
    assert (w.push_pull(gradient) == -100 - step).all() and client.step == step + 1


@pytest.mark.parametrize("overlap", [False, True])
def test_an_optimizer_under_interrupts_takes_each_step_or_none(pserver, overlap):
    client, weight = pserver.connect(), plait.Parameter(0.0)
    optimizer, chance = Optimizer(client, [weight], lr=1, overlap=overlap), random.Random(0)
    gradients, fired = plait.Gradients({weight: 1.0}), []

    def interrupt():
        fired.append(True)
        ctrl_c()

    while len(fired) < 150:
        with contextlib.suppress(KeyboardInterrupt):  # noqa: SIM117
            with signal_after(chance.uniform(1e-5, 2e-3), interrupt):
                for _ in range(20):
                    optimizer.step(gradients)
    optimizer.step(gradients)
    optimizer.pull()
    assert weight.item() == -optimizer.steps < 0


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("handler", ["raises", "pushes"])
def test_a_signal_is_safe_at_any_call_or_return_in_a_push(pserver, shards, handler):
    client = pserver.connect(pserver(ports_num=shards))
    w, total = client.dense("w", np.zeros(4096), lr=1), 0

    def signal_at(events_left):
        def on_event(frame, event, argument):
            # Polling makes any number of calls, which are all alike.
            counts = event in ("call", "c_return") and frame.f_code.co_name != "frame_comes_soon"
            if counts and not next(events_left):
                sys.setprofile(None)
                fired.append(True)
                ctrl_c() if handler == "raises" else w.push(np.full(4096, 1000))

        return on_event

    for instant in itertools.count(0, 1 if shards == 1 else 5):
        before, fired = client.step, []
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(signal_at(itertools.count(instant, -1)))
            w.push(np.ones(4096))
            sys.setprofile(None)
        total += client.step - before if handler == "raises" else 1 + 1000 * len(fired)
        assert (w.pull() == -total).all()
        if not fired:
            break
    assert instant > 50


def test_a_signal_handler_can_save_while_a_push_waits(pserver, tmp_path):
    server = pserver(num_gradient_servers=2, checkpoint_dir=tmp_path)
    first, second = (pserver.connect(server, rank) for rank in (0, 1))
    w = first.dense("w", 0, lr=1)

    def handler():
        second.close()
        first.checkpoint()

    with signal_after(0.2, handler):
        assert w.push_pull(1) == -1
    assert first.step == 1 and server.status()[0]["checkpoint_step"] is not None


def test_a_client_that_was_interrupted_still_leaves(pserver):
    server = pserver(num_gradient_servers=2)
    first, second = (pserver.connect(server, rank) for rank in (0, 1))
    with pytest.raises(KeyboardInterrupt), signal_after(0.05, ctrl_c):
        first.table("never declared")
    first.close()
    assert second.dense("w", 0, lr=1).push_pull(1) == -1


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs memfd, and prlimit")
def test_a_round_that_runs_out_of_memory_is_never_seen_in_part(pserver):
    server = pserver(num_gradient_servers=2, reduce="sum")
    clients = [pserver.connect(server, rank) for rank in (0, 1)]
    ids, ones = np.arange(10_000), np.ones((10_000, 1024), np.float32)
    tables = [(c.dense("w", 0, lr=1), c.sparse("rows", 1024, lr=1, init_scale=0)) for c in clients]

    def push_on_both():
        for client, (w, rows) in zip(clients, tables, strict=True):
            client.exchange({w: 1, rows: (ids, ones)})

    push_on_both(), push_on_both()
    assert tables[0][0].pull() == -4
    pages = int(Path(f"/proc/{server.pid}/statm").read_text().split()[0])
    unlimited = resource.prlimit(server.pid, resource.RLIMIT_AS)
    # There is room for one more buffer, but not for joining the two trainers' rows.
    limit = pages * resource.getpagesize() + ones.nbytes * 3 // 2
    resource.prlimit(server.pid, resource.RLIMIT_AS, (limit, unlimited[1]))
    push_on_both()
    w, rows = tables[0]
    for call in (w.pull, lambda: w.push(1)):
        with pytest.raises(MemoryError, match="server is out of memory"):
            call()
    resource.prlimit(server.pid, resource.RLIMIT_AS, unlimited)
    assert clients[0].step == 3 and w.pull() == -6 and (rows.pull(ids) == -6).all()


def test_huge_gradients_give_finite_weights_or_are_refused(pserver):
    server = pserver(num_gradient_servers=2)
    clients = [pserver.connect(server, rank) for rank in (0, 1)]
    for client in clients:
        w, rows = client.dense("w", 0, lr=1e-30), client.sparse("rows", 1, lr=1e-30, init_scale=0)
        client.exchange({w: 3e38, rows: ([5, 6], [[3e38], [3e38]])})
    np.testing.assert_allclose([w.pull(), *rows.pull([5, 6]).flat], -3e8, rtol=1e-6)
    summed = pserver.connect(pserver(num_gradient_servers=2, reduce="sum")).dense("w", 0)
    for push in [
        lambda: rows.push([5, 5], [[3e38], [3e38]]),
        lambda: client.dense("fast", 0, lr=10).push(3e38),
        lambda: summed.push(3e38),
    ]:
        with pytest.raises(FloatingPointError, match="fits in float32"):
            push()
    assert client.step == 1


def test_stopping_a_server_that_crashed_says_that_it_saved_nothing(pserver, tmp_path):
    server = pserver(checkpoint_dir=tmp_path)
    os.kill(server.pid, signal.SIGKILL)
    while server.running:
        time.sleep(0.01)
    with pytest.raises(ServerError, match="signal 9"):
        server.stop()
    server.stop()

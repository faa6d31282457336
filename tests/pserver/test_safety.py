"""Nothing that was accepted or stored is lost, mixed up, or shown to another user."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import plait
from plait import nn
from plait.pserver import Optimizer, RestoredError, export
from plait.pserver._client.snapshots import Snapshot
from plait.pserver._server import handle, sockets

IDS, ONES = np.arange(60), np.ones(5000)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_server_with_no_key_serves_only_its_own_user(pserver):
    code = """if True:
        import encodings.idna, os, sys
        from plait.pserver import connect, status
        os.setuid(65534)
        for call in connect, status:
            try:
                call(sys.argv[1])
            except PermissionError as error:
                print(error)
    """
    said = subprocess.check_output([sys.executable, "-c", code, *pserver.addresses], text=True)
    assert said.count("expected the user who started this server") == 2


def test_a_socket_that_has_been_closed_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        with listener.accept()[0] as far:
            assert sockets.is_own_user(far)
            near.close()
            assert not sockets.is_own_user(far)


def test_a_checkpoint_folder_serves_one_job_at_a_time(pserver, tmp_path):
    first, second = (pserver(checkpoint_dir=tmp_path) for _ in "ab")
    w = pserver.connect(first).dense("w", 0, lr=1)
    pserver.connect(second, None)  # Reading is harmless.
    with pytest.raises(ValueError, match="servers of another are using"):
        pserver.connect(second)
    w.push(1)
    first.stop()
    with pytest.raises(ValueError, match="another job has saved one since"):
        pserver.connect(second)
    second.restart()
    assert pserver.connect(second).table("w").pull() == -1


@pytest.mark.parametrize(
    "then", [{"ports_num": 2}, {"ports_num": 3}, {"mode": "async"}, {"num_gradient_servers": 1}]
)
def test_a_clean_stop_keeps_a_push_that_waits_for_its_round(pserver, tmp_path, then):
    settings = {"num_gradient_servers": 2, "reduce": "sum", "checkpoint_dir": tmp_path}
    with pserver(ports_num=2, **settings) as server, pserver.connect(server, 1) as client:
        w, rows = client.dense("w", ONES, lr=1), client.sparse("rows", 1, lr=1, init_scale=0)
        w.weight_decay = 0.5
        client.exchange({w: ONES, rows: (IDS, np.ones((60, 1)))})
    server = pserver(**settings | then)
    client = pserver.connect(server, 0)
    client.exchange({client.table("rows"): (IDS, np.full((60, 1), 10))})
    assert (client.table("w").pull() == -0.5).all()
    assert (client.table("rows").pull(IDS) == -11).all()
    assert client.trainers == 1 or pserver.connect(server, 1).step == 1


def test_a_stop_waits_for_as_long_as_a_checkpoint_grows(pserver, tmp_path, monkeypatch):
    """The server never gets the signal. A draft that stands for its own grows, and then stalls."""
    server = pserver(checkpoint_dir=tmp_path)
    monkeypatch.setattr(server._process, "send_signal", lambda number: None)
    monkeypatch.setattr(server._process, "kill", lambda: os.kill(server.pid, signal.SIGKILL))
    monkeypatch.setattr(handle, "_FLUSH_SECONDS", 0)
    sizes = [5, 4, 3, 2, 1]
    drafts = lambda _: {"draft": sizes.pop() if sizes else 5}  # noqa: E731
    monkeypatch.setattr(handle.CheckpointFolder, "drafts", drafts)
    with pytest.raises(TimeoutError, match="without progress"):
        server.stop(0.01)
    assert not sizes


@pytest.mark.parametrize("ending", ["close", "abandon", "exception"])
def test_a_push_that_was_counted_and_never_delivered_is_reported(pserver, ending):
    server = pserver()
    client = pserver.connect(server, timeout=0.1)
    w = client.dense("w", 0, lr=1)
    os.kill(server.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, server.pid, os.WSTOPPED)
    (timer := threading.Timer(0.1, server.kill)).start()
    with pytest.raises(TimeoutError):
        w.push(1)
    timer.join()
    assert client.step == 1
    with pytest.raises(TimeoutError, match="step 1 of rank 0 may be lost"):
        client.__exit__(KeyError) if ending == "exception" else getattr(client, ending)()


def test_closing_reports_steps_that_a_restore_lost(pserver, tmp_path):
    server = pserver(checkpoint_dir=tmp_path)
    client = pserver.connect(server)
    client.dense("w", 0).push(1)
    server.kill(), server.restart()
    with pytest.raises(RestoredError):
        client.close()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_export_is_one_moment_while_training_goes_on(pserver, tmp_path, mode):
    server, done = pserver(ports_num=3, mode=mode, max_frame=1 << 16), []
    client = pserver.connect(server)
    w, rows = client.dense("w", 0 * ONES, lr=1), client.sparse("rows", 1, lr=1, init_scale=0)

    def train():
        while not done:
            client.exchange({w: ONES, rows: (IDS, np.ones((60, 1)))})

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            for source in [server.addresses, client] * 4:
                export(source, tmp_path / "file")
                arrays = load_file(tmp_path / "file")
                assert len({*arrays["w"], *arrays["rows.rows"].flat}) == 1
        finally:
            done.append(True)
        training.result()


def test_a_snapshot_outlasts_pushes_evictions_deletions_and_drops(pserver):
    client = pserver.connect(pserver(ports_num=2))
    tables = [client.sparse(name, 1, max_rows=100) for name in ("evicted", "deleted", "dropped")]
    for table in tables:
        table.assign(IDS, IDS[:, None])
    with Snapshot(client, None) as snapshot:
        tables[0].push(IDS[:5], np.ones((5, 1)))
        for ids in np.split(np.arange(100, 400), 10):
            tables[0].push(ids, np.ones((30, 1)))
        tables[1].delete(IDS[::2]), tables[2].drop()
        for spec in snapshot.specs.values():
            ids, rows = (np.concatenate([*snapshot.pieces(spec, only)]) for only in (True, False))
            assert sorted(ids) == list(IDS) and (rows[:, 0] == ids).all()


def test_a_saved_model_has_its_tables_and_loads_them(pserver, tmp_path):
    def model_on(client):
        model = nn.Module()
        model.bias, model.w = plait.Parameter(1.0), client.dense("w", np.zeros((2, 3)))
        model.tables = [client.sparse("users", 2)]
        return model

    model, other = model_on(pserver.connect()), model_on(pserver.connect(pserver(ports_num=2)))
    model.w.assign(np.ones((2, 3))), model.tables[0].assign([7, 9], [[1, 2], [3, 4]])
    other.tables[0].assign([8], [[5, 6]])
    plait.save(model, tmp_path / "model.safetensors")
    plait.load(other, tmp_path / "model.safetensors")
    assert other.tables[0].ids().tolist() == [7, 9] and (other.w.pull() == 1).all()
    assert other.tables[0].pull([7, 9]).tolist() == [[1, 2], [3, 4]]


def test_a_saved_model_has_all_its_tables_from_one_step(pserver, tmp_path, monkeypatch):
    server = pserver(num_gradient_servers=2, mode="async", ports_num=2)
    own, other = (pserver.connect(server, rank) for rank in (0, 1))
    models = {name: nn.Module() for name in "ab"}
    models["a"].w, models["b"].w = own.dense("a", 0, lr=1), own.sparse("b", 1, lr=1, init_scale=0)
    push, read = {other.table("a"): 1, other.table("b"): ([7], [[1]])}, Snapshot.pieces
    other.exchange(push)
    monkeypatch.setattr(
        Snapshot, "pieces", lambda *a, **k: (other.exchange(push), read(*a, **k))[1]
    )
    plait.save(models, tmp_path / "file")
    saved = plait.io.read_arrays(tmp_path / "file")[0]
    assert (saved["a.w"], saved["b.w.rows"], other.step) == (-1, -1, 4)


def test_a_stale_handle_never_reaches_a_later_table(pserver):
    server = pserver(num_gradient_servers=2, mode="async")
    first, second, reader = (pserver.connect(server, rank) for rank in (0, 1, None))
    table, old, seen = (client.sparse("t", 1, lr=100) for client in (first, second, reader))
    table.drop()
    new, old.lr = first.sparse("t", 1, lr=1, init_scale=0), 50
    for use in (lambda: old.push([1], [[1]]), old.drop, old.ids, lambda: seen.pull([1])):
        with pytest.raises(ValueError, match="has been dropped"):
            use()
    second.dense("other", 0).push(1)
    assert new.pull([1]) == 0 and second.table("t").lr == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("keyed", [False, True])
def test_a_forked_client_reads_on_connections_of_its_own(pserver, keyed):
    key = pserver.keygen() if keyed else None
    client = pserver.connect(pserver(key=key), key=key)
    table, ids = client.sparse("t", 64, lr=1), np.arange(2000)
    table.assign(ids, ids[:, None] * np.ones(64))

    def work(wanted):
        with client:
            for _ in range(50):
                assert (table.pull(wanted)[:, 0] == wanted).all()
            with pytest.raises(ValueError, match="child of a fork"):
                table.push([0], np.ones((1, 64)))

    fork, connection = multiprocessing.get_context("fork"), client._membership.connection
    workers = [fork.Process(target=work, args=(half,)) for half in np.split(ids, 2)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert table.push_pull([0], np.ones((1, 64)), 0)[0] == -1
    assert client._membership.connection is connection


def test_two_models_cannot_share_tables_by_accident(pserver):
    client, actor, critic = pserver.connect(), nn.Linear(2, 2), nn.Linear(2, 2)
    before = critic.weight.tolist()
    Optimizer(client, actor), Optimizer(client, actor)
    with pytest.raises(ValueError, match="its own prefix="):
        Optimizer(client, critic)
    Optimizer(client, critic, prefix="critic.")
    assert critic.weight.tolist() == before


def test_memory_follows_the_rows_that_exist(pserver):
    server = pserver()
    client = pserver.connect(server)

    def resident():
        return int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) >> 8

    before = resident()
    for number in range(300):
        client.sparse(str(number), 8).push([1], np.ones((1, 8)))
    assert resident() - before < 30
    large, ids = client.sparse("large", 64, "adam", lr=1, init_scale=0), np.arange(20_000)
    large.push(ids, np.ones((20_000, 64)))
    large.delete(ids[10:])
    assert server.status()[0]["tables"]["large"]["bytes"] < 10_000
    np.testing.assert_allclose(large.push_pull(ids[:10], np.ones((10, 64)), 3), -2, rtol=1e-5)

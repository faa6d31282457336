import shutil
from pathlib import Path

import numpy as np
import pytest

from plait.pserver import Optimizer, RestoredError, ServerError

KEPT = Path(__file__).parent.parent / "data" / "pserver_checkpoint_1"
IDS = np.arange(-20, 20)


def train(client, steps, length=3000):
    w, rows = client.dense("w", np.zeros(length), "adam"), client.sparse("rows", 2, "adam")
    while client.step < steps:
        size = np.sin(client.step + 1)
        client.exchange({w: np.arange(length) * size, rows: (IDS, np.full((40, 2), size))})
    return np.append(w.pull(), rows.pull(IDS))


def test_training_goes_on_unchanged_on_other_numbers_of_shards(pserver, tmp_path):
    for steps, ports in [(2, [1]), (4, [2, 1]), (6, [2])]:
        servers = [pserver(ports_num=count, checkpoint_dir=tmp_path) for count in ports]
        with pserver.connect([address for s in servers for address in s.addresses]) as client:
            assert client.step == steps - 2
            weights = train(client, steps)
        for server in servers:
            server.stop()
    np.testing.assert_array_equal(weights, train(pserver.connect(), 6))
    assert len(list(tmp_path.glob("run-*"))) == 2


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_one_server_crashes_and_all_go_back(pserver, tmp_path, mode):
    first, second = (pserver(checkpoint_dir=tmp_path, checkpoint_every=2, mode=mode) for _ in "ab")
    client = pserver.connect(first.addresses + second.addresses)
    w = client.dense("w", np.zeros(4096), lr=1)
    for _ in range(3):
        w.push(np.ones(4096))
    late = client.dense("late", 5)
    second.kill()
    second.restart()
    with pytest.raises(RestoredError, match="back at step 2"):
        w.push(np.ones(4096))
    assert client.step == 2 and late.pull() == 5
    assert (w.push_pull(np.ones(4096)) == -3).all()


def test_training_does_not_go_on_unsaved(pserver, tmp_path):
    client = pserver.connect(pserver(checkpoint_dir=tmp_path / "kept", checkpoint_every=2))
    w = client.dense("w", 0, lr=1)
    w.push(1)
    (tmp_path / "kept").rename(tmp_path / "away")
    assert w.push_pull(1) == -2
    with pytest.raises(ServerError, match=r"at step 2.*could not write.*client\.checkpoint"):
        w.push(1)
    (tmp_path / "away").rename(tmp_path / "kept")
    client.checkpoint()
    assert client.step == 2 and len(list(tmp_path.glob("kept/run-*-step-2-*"))) == 1


def test_a_restart_without_checkpoints_is_reported(pserver):
    server = pserver()
    w = pserver.connect(server).dense("w", 0)
    server.restart()
    with pytest.raises(ServerError, match="lost its tables"):
        w.pull()


def test_format_1_still_loads_and_damage_is_named(pserver, tmp_path):
    folder = shutil.copytree(KEPT, tmp_path / "kept")
    client = pserver.connect(pserver(checkpoint_dir=folder))
    assert client.step == 2
    np.testing.assert_allclose(train(client, 3, 8), train(pserver.connect(), 3, 8), atol=1e-7)
    (file,) = folder.glob("*/shard-1.npz")
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(ServerError, match=r"whole checkpoint file.*shard-1"):
        pserver(checkpoint_dir=folder)


def test_format_3_still_loads_with_its_edits(pserver, tmp_path):
    folder = shutil.copytree(KEPT.with_name("pserver_checkpoint_3"), tmp_path / "kept")
    client = pserver.connect(pserver(checkpoint_dir=folder))
    assert (client.step, client.edits, Optimizer(client, []).steps) == (2, 1, 2)
    np.testing.assert_allclose(train(client, 3, 3), train(pserver.connect(), 3, 3), atol=1e-7)


def test_format_4_still_loads_with_its_push_that_waits(pserver, tmp_path):
    """Rank 1 had pushed a gradient of 1 to a weight of 1, with a decay of 0.25."""
    folder = shutil.copytree(KEPT.with_name("pserver_checkpoint_4"), tmp_path / "kept")
    server = pserver(checkpoint_dir=folder, num_gradient_servers=2)
    client = pserver.connect(server)
    client.table("other").push(0)
    assert client.table("w").pull() == 0.25 and pserver.connect(server, 1).step == 1


def test_learning_rates_are_restored(pserver, tmp_path):
    server = pserver(checkpoint_dir=tmp_path)
    with pserver.connect(server) as client:
        w = client.dense("w", 0, lr=1)
        w.lr = 0.5
        client.checkpoint()
        w.lr = 0.125
        w.push(1)
        server.kill()
        server.restart()
        with pytest.raises(RestoredError):
            w.pull()
        assert w.lr == 0.5
        w.lr = 0.25
    server.restart()
    assert pserver.connect(server).dense("w", 0, lr=1).push_pull(1) == -0.25

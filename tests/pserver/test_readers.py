"""Clients with rank=None change nothing."""

import numpy as np
import pytest


def test_their_pulls_store_no_rows(pserver):
    rows, ids = pserver.connect().sparse("rows", 4), np.arange(1000)
    seen = pserver.connect(rank=None).table("rows").pull(ids)
    assert pserver._default.status()[0]["tables"]["rows"]["rows"] == 0
    np.testing.assert_array_equal(seen, rows.pull(ids))


def test_their_declarations_bind_no_trainer(pserver):
    server = pserver(ports_num=2)
    reader = pserver.connect(server, None)
    w, rows = reader.dense("w", 5), reader.sparse("rows", 3)
    assert w.pull() == 5 and not server.status()[0]["tables"]
    trainer = pserver.connect(server)
    assert trainer.dense("w", 1, "adam").pull() == w.pull() == 1
    trainer.sparse("rows", 8)
    with pytest.raises(ValueError, match="sparse of width 8"):
        rows.pull([1])


def test_their_addresses_bind_no_trainer_and_they_cause_no_checkpoint(pserver, tmp_path):
    server = pserver(ports_num=2, checkpoint_dir=tmp_path)
    pserver.connect(server, None)
    server.restart()
    assert not list(tmp_path.glob("run-*"))
    for addresses in (server.addresses[::-1], server.addresses[1:]):
        pserver.connect(addresses, None)
    assert pserver.connect(server).dense("w", 0, lr=1).push_pull(1) == -1


def test_they_cannot_crowd_out_a_trainer(pserver):
    with pytest.raises(ConnectionRefusedError, match="clients with rank=None"):
        for _ in range(300):
            pserver.connect(rank=None)
    assert pserver.connect().dense("w", 0, lr=1).push_pull(1) == -1

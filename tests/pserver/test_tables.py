"""Listing, assigning, deleting and dropping, and tables with a cap."""

import collections
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from plait.pserver import RestoredError
from plait.pserver._client.links import Request
from plait.pserver._client.rounds import Change, Part, requests_for

IDS = np.arange(50)


def column(values):
    return np.asarray(values, np.float32).reshape(-1, 1)


def test_rows_are_listed_assigned_and_deleted(pserver):
    client = pserver.connect(pserver(ports_num=3, max_frame=4096))
    rows, w = client.sparse("rows", 1, "adagrad", lr=1), client.dense("w", np.zeros(1000))
    initial = rows.pull([7])
    for some in np.split(np.arange(-2000, 2000), 10):
        rows.assign(some, column(some))
    rows.assign([5, 5], [[1], [2]])
    w.assign(np.arange(1000))
    assert rows.pull([5, -9]).tolist() == [[2], [-9]] and (w.pull() == np.arange(1000)).all()
    assert (client.step, client.edits) == (0, 12)
    rows.push([7], [[100]])
    rows.assign([], [])
    rows.delete([7, 7, 10**9])
    rows.delete(set(range(100, 500)))
    assert rows.ids().tolist() == [i for i in range(-2000, 2000) if i != 7 and not 100 <= i < 500]
    # Adagrad's first step is the rate itself, so the row's state has gone too.
    np.testing.assert_allclose(rows.push_pull([7], [[1]], [7]), initial - 1, rtol=1e-5)


@pytest.mark.parametrize("shards", [1, 2])
def test_bad_edits_change_nothing(pserver, shards):
    server = pserver(ports_num=shards)
    client = pserver.connect(server)
    rows = client.sparse("rows", 1)
    read_only = pserver.connect(server, None).table("rows")
    for kind, text, call in [
        (ValueError, "finite values", lambda: rows.assign(IDS, column([*IDS[1:], np.nan]))),
        (ValueError, r"shape \(50, 1\)", lambda: rows.assign(IDS, IDS)),
        (TypeError, "int64", lambda: rows.delete([0.5])),
        (ValueError, "max_rows", lambda: client.sparse("capped", 1, max_rows=shards - 1)),
        (ValueError, "first declared", lambda: client.sparse("rows", 1, max_rows=9)),
        (ValueError, "rank=None", lambda: read_only.assign([1], [[1]])),
        (ValueError, "rank=None", lambda: read_only.delete([1])),
        (ValueError, "rank=None", read_only.drop),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert client.edits == 0 and rows.ids().size == 0


def test_one_trainer_edits_while_the_push_of_another_waits(pserver):
    server = pserver(num_gradient_servers=2, reduce="sum", ports_num=2)
    clients = [pserver.connect(server, rank) for rank in (0, 1)]
    a, b = (client.sparse("rows", 1, lr=1, init_scale=0) for client in clients)
    a_old, b_old = (client.sparse("old", 1) for client in clients)
    a.assign(IDS, column(IDS))
    clients[1].exchange({b: (IDS, column(IDS * 0 + 1)), b_old: ([1], [[1]])})
    a.delete(IDS[:25])
    a.assign(IDS[:25] + 100, column(IDS[:25]))  # These take the deleted rows' memory.
    a_old.drop()
    a.push([], np.zeros((0, 1)))
    assert b.pull(IDS).ravel().tolist() == [-1] * 25 + list(range(24, 49))
    assert (b.pull(IDS[:25] + 100) == column(IDS[:25])).all()
    b_old.lr = 0.5
    b.push([1], [[1]])
    with pytest.raises(ValueError, match="'old' has been dropped"):
        b_old.push([1], [[1]])


def test_a_dropped_table_stays_dropped_and_its_name_is_free(pserver, tmp_path):
    server = pserver(num_gradient_servers=2, mode="async", ports_num=2, checkpoint_dir=tmp_path)
    first, second = (pserver.connect(server, rank) for rank in (0, 1))
    for client in (second, first):
        gone, renewed = client.sparse("gone", 1), client.dense("renewed", np.ones(3))
    gone.drop(), renewed.drop()
    first.sparse("renewed", 4).assign([1], [[1, 2, 3, 4]])
    for use in renewed.drop, renewed.pull:
        with pytest.raises(ValueError, match="has been dropped"):
            use()
    server.restart()
    assert second.table("renewed").pull(1).tolist() == [1, 2, 3, 4]
    assert [list(shard["tables"]) for shard in server.status()] == [["renewed"]] * 2


def test_an_edit_that_a_crash_loses_is_reported(pserver, tmp_path):
    server = pserver(checkpoint_dir=tmp_path)
    client = pserver.connect(server)
    w = client.dense("w", 0)
    w.assign(1), client.checkpoint(), w.assign(2)
    server.kill(), server.restart()
    with pytest.raises(RestoredError):
        w.pull()
    assert client.edits == 1 and w.pull() == 1


@pytest.mark.parametrize("action", ["delete", "drop"])
@pytest.mark.parametrize("then", ["it rejoins", "it stays dead", "the servers stop"])
def test_an_edit_that_reached_one_shard_is_completed(pserver, tmp_path, action, then):
    server = pserver(ports_num=3, checkpoint_dir=tmp_path)
    client = pserver.connect(server)
    rows = client.sparse("rows", 1)
    rows.assign(IDS, column(IDS))
    change = Change(rows, action, [Part(40, [IDS[:40]])] * 3)
    call = client._membership.connection.call
    call(
        requests_for({"stage": 2, "edit": True}, [change], (), client._membership.connection.shares)
    )
    call([Request({"op": "exchange", "commit": 2, "edit": True})])
    client.abandon()
    while any(shard["trainers"][0]["state"] != "lost" for shard in server.status()):
        pass
    if then == "the servers stop":
        server.stop()
        server = pserver(ports_num=2, checkpoint_dir=tmp_path)
    back = pserver.connect(server, None if then == "it stays dead" else 0)
    assert back.rank is None or back.edits == 2
    assert back.sparse("rows", 1).ids().tolist() == (list(IDS[40:]) if action == "delete" else [])


def test_a_cap_evicts_as_a_plain_model_does(pserver, tmp_path):
    server, chance = pserver(checkpoint_dir=tmp_path), random.Random(0)
    rows = pserver.connect(server).sparse("rows", 1, lr=1, init_scale=0, max_rows=40)
    model = collections.OrderedDict()
    for turn in range(300):
        ids = chance.choices(range(120), k=chance.choice([1, 5, 20, 70]))
        if chance.random() < 0.2:
            rows.delete(ids)
            model = collections.OrderedDict((k, v) for k, v in model.items() if k not in ids)
        else:
            rows.push(ids, np.ones((len(ids), 1)))
            for each in ids:
                model[each] = model.pop(each, 0) - 1
        while len(model) > 40:
            model.popitem(last=False)
        if turn == 150:
            server.restart()
        assert rows.pull(range(120)).ravel().tolist() == [model.get(i, 0) for i in range(120)]
        assert rows.ids().tolist() == sorted(model)


def test_a_cap_holds_over_shards_and_keeps_its_order_on_another_number(pserver, tmp_path):
    server = pserver(ports_num=3, checkpoint_dir=tmp_path)
    rows, sizes = pserver.connect(server).sparse("rows", 1, max_rows=1000), []
    for ids in np.split(np.arange(20_000), 200):
        rows.push(ids, np.ones((100, 1)))
        sizes.append(sum(shard["tables"]["rows"]["bytes"] for shard in server.status()))
    assert len(rows.ids()) == 1000 and sizes[-1] <= 1.01 * sizes[30]
    server.stop()
    rows = pserver.connect(pserver(checkpoint_dir=tmp_path)).table("rows")
    rows.push(np.arange(500), np.ones((500, 1)))
    assert len(rows.ids()) == 1000 and rows.ids()[500] > 19_450


def test_status_says_who_kept_the_others_waiting(pserver):
    server = pserver(num_gradient_servers=3)
    tables = [pserver.connect(server, rank).dense("w", 0) for rank in range(3)]
    assert server.status()[0]["latency"] is None
    tables[0].push(1), tables[1].push(1)
    start = time.monotonic()
    with ThreadPoolExecutor(2) as pool:
        pulls = [pool.submit(table.pull) for table in tables[:2]]
        while server.status()[0]["kept_waiting"][2] < 0.2:
            time.sleep(0.02)
        tables[2].push(1)
    (shard,) = server.status()
    assert all(pull.done() for pull in pulls) and shard["kept_waiting"][:2] == [0, 0]
    assert 0.2 <= shard["kept_waiting"][2] <= time.monotonic() - start
    assert shard["latency"]["rounds"] == [shard["latency"]["max"]] and shard["latency"]["max"] > 0.2

"""Two copies of each row: failing over, catching up, and never serving a stale one."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pserver.failovers import copies_of, wait_until_whole
from safetensors.numpy import load_file

import plait
from plait.pserver import RestoredError, ServerError
from plait.pserver._client.links import Link, Request
from plait.pserver._client.rounds import requests_for
from plait.pserver._views import place_copies

IDS, ONES = np.arange(60), np.ones(5000)


def start(pserver, count, **settings):
    servers = [pserver(**settings) for _ in range(count)]
    return servers, [address for server in servers for address in server.addresses]


def cut(server):
    os.kill(server.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, server.pid, os.WSTOPPED)


def mend(server):
    os.kill(server.pid, signal.SIGCONT)


def test_a_trainer_may_connect_while_another_begins_the_job(pserver, monkeypatch):
    _, addresses = start(pserver, 3, num_gradient_servers=2)
    greet, clients = Link.greet, []

    def greet_after_the_other_has_connected(link):
        if link.index == 2:
            monkeypatch.undo()
            clients.append(plait.pserver.connect(addresses, 0, replicas=2))
        return greet(link)

    monkeypatch.setattr(Link, "greet", greet_after_the_other_has_connected)
    with plait.pserver.connect(addresses, 1, replicas=2) as second, clients[0] as first:
        tables = [client.dense("w", 0.0, lr=1) for client in (first, second)]
        tables[0].push(2.0)
        assert tables[1].push_pull(4.0) == -3


class Training:
    """Its tables depend on the optimizer's state, on the rate, and on the order of eviction."""

    def __init__(self, clients):
        self.clients, self.random = clients, np.random.default_rng(0)
        self.tables = [
            (
                client.dense("w", ONES, "adam"),
                client.sparse("rows", 3, "adam"),
                client.sparse("capped", 2, "adagrad", max_rows=90),
            )
            for client in clients
        ]

    def push(self, rank):
        (w, rows, capped), normal = self.tables[rank], self.random.normal
        w.lr, w.weight_decay = self.random.random(2)
        ids = self.random.integers(200, size=20)
        push = {w: normal(size=5000), rows: (ids, normal(size=(20, 3)))}
        self.clients[rank].exchange(push | {capped: (ids, normal(size=(20, 2)))})

    def rounds(self, count):
        for _ in range(count):
            self.push(0), self.push(1)
            self.tables[0][1].pull(self.random.integers(1000, size=5))
            self.tables[1][1].delete(self.random.integers(200, size=5))

    def state(self):
        w, rows, capped = self.tables[0]
        return [w.pull(), rows.ids(), rows.pull(rows.ids()), capped.ids(), capped.pull(range(200))]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_job_that_loses_each_server_in_turn_ends_as_one_that_lost_none(pserver, mode):
    key = pserver.keygen() if mode == "sync" else None
    servers, addresses = start(pserver, 3, num_gradient_servers=2, mode=mode, key=key)
    plain = pserver(ports_num=3, num_gradient_servers=2, mode=mode)
    jobs = (
        Training([pserver.connect(addresses, rank, replicas=2, key=key) for rank in (0, 1)]),
        Training([pserver.connect(plain, rank) for rank in (0, 1)]),
    )
    for server in servers:
        for job in jobs:
            job.rounds(5)
        server.kill()
        for job in jobs:
            job.rounds(5), job.push(0)
        server.restart()
        wait_until_whole(addresses, key)  # In sync mode, a push is waiting for its round.
        for job in jobs:
            job.push(1)
    for ours, theirs in zip(*(job.state() for job in jobs), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_copies_agree_while_async_trainers_race_and_one_catches_up(pserver):
    servers, addresses = start(pserver, 2, num_gradient_servers=3, mode="async")
    clients, done = [pserver.connect(addresses, rank, replicas=2) for rank in range(3)], []

    def train(client):
        w, rows = client.dense("w", ONES, "adam"), client.sparse("rows", 1, "adam", max_rows=100)
        random = np.random.default_rng(client.rank)
        while not done or client.step < 50:
            ids = random.integers(300, size=9)
            client.exchange({w: random.normal(size=5000), rows: (ids, random.normal(size=(9, 1)))})
            rows.delete(ids[:1])

    with ThreadPoolExecutor(3) as pool:
        training = [pool.submit(train, client) for client in clients]
        try:
            servers[0].kill(), servers[0].restart()
            wait_until_whole(addresses)
            time.sleep(0.2)
        finally:
            done.append(True)
        [each.result() for each in training]
    for first, second in copies_of(addresses, {"w": None, "rows": np.arange(300)}):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_push_that_only_the_leader_has_committed_counts_once(pserver, victim):
    servers, addresses = start(pserver, 3, num_gradient_servers=2, mode="async")
    first, second = (pserver.connect(addresses, rank, replicas=2) for rank in (0, 1))
    a, b = (client.dense("w", ONES, lr=1) for client in (first, second))
    connection = first._membership.connection
    changes = first._prepare({a: ONES}, None).push.changes
    connection.call(requests_for({"stage": 1}, changes, (), connection.shares))
    connection.call([Request({"op": "exchange", "commit": 1})])
    servers[victim].kill()
    counted = victim  # With the leader, the commit is gone.
    assert (b.push_pull(10 * ONES) == -9 - counted).all()
    first.abandon()
    assert pserver.connect(addresses, 0).step == counted


def test_a_server_that_comes_back_stale_serves_nothing_old(pserver):
    (first, second), addresses = start(pserver, 2)
    w = pserver.connect(addresses, replicas=2, timeout=0.5).dense("w", ONES, lr=1)
    readers = [pserver.connect(addresses, None, timeout=0.5).table("w") for _ in "ab"]
    cut(second)
    assert (w.push_pull(ONES) == 0).all()
    mend(second)
    assert (readers[0].pull() == 0).all()
    wait_until_whole(addresses)

    cut(second)
    assert (w.push_pull(ONES) == -1).all()
    first.kill()
    mend(second)
    for call in (w.pull, readers[1].pull, lambda: pserver.connect(addresses, None, timeout=0.5)):
        with pytest.raises(TimeoutError, match=r"no current copy|may be stale"):
            call()


def test_two_servers_that_are_cut_off_in_turn_never_serve_a_stale_row(pserver):
    (first, second), addresses = start(pserver, 2, num_gradient_servers=3, mode="async")
    idle, busy = (pserver.connect(addresses, r, replicas=2, timeout=0.5) for r in (0, 1))
    tables = [client.dense("w", ONES, lr=1) for client in (idle, busy)]
    cut(second)
    with ThreadPoolExecutor(2) as pool:  # The second server knows of neither.
        strangers = [pool.submit(pserver.connect, addresses, r, timeout=0.5) for r in (2, None)]
        for stranger in strangers:
            with pytest.raises(TimeoutError, match="Only a trainer that has reached both"):
                stranger.result()
    tables[1].pull()
    pserver.connect(addresses, 2).table("w").push(ONES)
    busy.close(), cut(first), mend(second)
    with pytest.raises(TimeoutError, match="may be stale"):
        tables[0].pull()
    first.kill()
    with pytest.raises(TimeoutError, match=r"no current copy|may be stale"):
        tables[0].pull()


def test_a_server_that_has_caught_up_knows_of_trainers_that_have_been_idle_since(pserver):
    (_, second), addresses = start(pserver, 2, num_gradient_servers=2, mode="async")
    pserver.connect(addresses, 0, replicas=2)
    wait_until_whole(addresses)
    second.kill(), second.restart()
    wait_until_whole(addresses)
    with contextlib.closing(Link(1, addresses[1], None, 10)) as link:
        link.open()
        assert [rank for rank, _ in link.ask({"op": "lock"})["silences"]] == [0]


def test_a_client_does_not_hold_an_old_silence_against_a_server(pserver):
    servers, addresses = start(pserver, 3, num_gradient_servers=2, mode="async")
    first, second = (pserver.connect(addresses, rank, replicas=2) for rank in (0, 1))
    a, b = (client.dense("w", ONES) for client in (first, second))
    servers[2].kill()
    a.pull()
    second._membership.connection.links[2].silent = True  # It learns of the new view without it.
    b.pull()
    servers[2].restart()
    wait_until_whole(addresses)
    b.pull()
    assert len(second._membership.connection.links) == 3


def test_a_replacement_with_other_settings_says_so_and_is_not_used(pserver):
    (_, second), addresses = start(pserver, 2)
    w = pserver.connect(addresses, replicas=2).dense("w", ONES, lr=1)
    second.kill()
    other = pserver(port=int(addresses[1].partition(":")[2]), reduce="sum")
    while "other settings" not in other.status()[0]["problem"]:
        time.sleep(0.02)
    assert (w.push_pull(ONES) == 0).all() and not other.status()[0]["tables"]


def test_a_new_client_finds_the_one_server_of_two_that_is_left(pserver, tmp_path):
    (first, _), addresses = start(pserver, 2)
    with pserver.connect(addresses, replicas=2) as client:
        client.sparse("rows", 1).assign(IDS, IDS[:, None])
    wait_until_whole(addresses)
    first.kill()
    assert plait.pserver.export(addresses, tmp_path / "file") == {"rows": 60}
    arrays = load_file(tmp_path / "file")
    assert (arrays["rows.rows"][:, 0] == arrays["rows.ids"]).all()


@pytest.mark.parametrize("saves", [False, True])
def test_losing_every_copy_is_an_error_and_then_the_checkpoint_applies(pserver, tmp_path, saves):
    servers, addresses = start(pserver, 3, checkpoint_dir=tmp_path if saves else None)
    client = pserver.connect(addresses, replicas=2, timeout=0.5)
    w = client.dense("w", ONES, lr=1)
    servers[0].kill()
    w.push(ONES)
    if saves:
        client.checkpoint()
    w.push(ONES)
    servers[1].kill()
    with pytest.raises(TimeoutError, match=f"no current copy left: .*{addresses[1]}"):
        w.pull()
    servers[0].restart(), servers[1].restart()
    with pytest.raises(ServerError, match="back at step 1" if saves else "every copy") as raised:
        w.pull()
    assert isinstance(raised.value, RestoredError) == saves
    if saves:
        servers[2].kill()
        assert (w.pull() == 0).all()


def test_a_clean_stop_keeps_everything_also_with_a_server_down(pserver, tmp_path):
    servers, addresses = start(pserver, 3, checkpoint_dir=tmp_path)
    w = pserver.connect(addresses, replicas=2).dense("w", ONES, lr=1)
    for server in servers:
        w.push(ONES) if server is not servers[2] else None
        server.stop()
    client = pserver.connect(pserver(checkpoint_dir=tmp_path))
    assert client.step == 2 and (client.table("w").pull() == -1).all()


def test_a_declaration_that_was_cut_short_leaves_the_copies_alike(pserver):
    _, addresses = start(pserver, 2)
    client = pserver.connect(addresses, replicas=2, timeout=1)
    spec = client.dense("other", 0)._spec.to_json() | {"name": "w"}
    client._membership.connection.call(
        [Request({"op": "declare", "spec": spec}, [np.float32([1])])]
    )
    client.dense("w", 2)
    assert [[*map(float, pair)] for pair in copies_of(addresses, {"w": None})] == [[2, 2]]


def test_three_copies_outlive_two_servers(pserver):
    servers, addresses = start(pserver, 3)
    w = pserver.connect(addresses, replicas=3).dense("w", ONES, lr=1)
    for server in servers[:2]:
        server.kill()
        w.push(ONES)
    assert (w.pull() == -1).all()


def test_refusals(pserver):
    _, addresses = start(pserver, 2)
    with pytest.raises(ValueError, match="at least 2 servers"):
        pserver.connect(pserver(ports_num=2), replicas=2)
    pserver.connect(addresses, replicas=2)
    for given, replicas, text in [(addresses, 1, "replicas=2"), (addresses[::-1], 2, "order")]:
        with pytest.raises(ValueError, match=text):
            pserver.connect(given, None, replicas=replicas)
    _, addresses = start(pserver, 2)
    pserver.connect(addresses)
    with pytest.raises(ValueError, match="replicas=1"):
        pserver.connect(addresses, None, replicas=2)


@pytest.mark.parametrize("hosts", ["aabb", "abab", "abc", "aaab", "aaa", "aabbcc"])
def test_copies_go_to_different_hosts_where_there_are_several(hosts):
    holders = place_copies(hosts, [str(server) for server in range(len(hosts))], 2)
    for part, (first, second) in enumerate(holders):
        assert part == first != second and (hosts[first] != hosts[second] or hosts == "aaa")
    if hosts != "aaab":
        assert sorted(second for _, second in holders) == list(range(len(hosts)))

"""Bad input, and clients that stop half way. Each test speaks only to a server of its own."""

import contextlib
import io
import socket

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.pserver import ProtocolError, _wire
from plait.pserver._client.links import Request
from plait.pserver._client.rounds import requests_for


def frame(message, arrays=()):
    sent = []
    _wire.write_frame(sent.append, message, arrays)
    return b"".join(sent)


@pytest.mark.parametrize("shards", [1, 2])
def test_bad_requests_change_nothing(pserver, shards):
    server = pserver(ports_num=shards, max_frame=1 << 16)
    client = pserver.connect(server)
    w, rows = client.dense("w", np.zeros(4096), lr=1), client.sparse("rows", 64)
    many = np.arange(1000)
    for kind, text, call in [
        (ValueError, r"shape \(4096,\)", lambda: w.push(np.ones(3))),
        (FloatingPointError, "'w'", lambda: w.push(np.r_[np.ones(4095), np.nan])),
        (
            FloatingPointError,
            "'rows'",
            lambda: client.exchange({w: np.ones(4096), rows: (1, [np.inf] * 64)}),
        ),
        (TypeError, "int64", lambda: rows.pull([1.5])),
        (ValueError, "first declared", lambda: client.dense("w", np.zeros(4096), "adam")),
        (ValueError, "first declared", lambda: client.sparse("rows", 3)),
        (ValueError, "among", lambda: client.dense("v", 0, "newton")),
        (ValueError, "max_frame", lambda: rows.push(many, np.ones((1000, 64)))),
        (ValueError, "max_frame", lambda: rows.pull(many)),
        (ValueError, "rank below", lambda: pserver.connect(server, 1)),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert client.step == 0
    assert [shard["tables"]["rows"]["rows"] for shard in server.status()] == [0] * shards
    assert (w.push_pull(np.ones(4096)) == -1).all()


def test_a_rank_used_twice(pserver):
    w = pserver.connect().dense("w", 0, lr=1)
    with pytest.raises(ValueError, match="rank 0 is in use"):
        pserver.connect()
    assert w.push_pull(1) == -1


def test_bad_frames_are_answered(pserver):
    w = pserver.connect().dense("w", 7)
    host, port = pserver.addresses[0].split(":")
    for data, text in [
        (b"GET / HTTP/1.1\r\nHost: here\r\n\r\n", "expected a frame of plait's protocol"),
        (_wire.HEADER.pack(_wire.MAGIC, 99, 0, 0), "version 4, got 99"),
        (_wire.HEADER.pack(_wire.MAGIC, _wire.VERSION, 2, 1 << 60), "within the limit"),
        (frame({"op": "hello"})[:-3], "cut off"),
        (frame({"op": "exchange"}), "a request that is due"),
    ]:
        with socket.create_connection((host, int(port)), 30) as raw, raw.makefile("rb") as stream:
            raw.sendall(data)
            raw.shutdown(socket.SHUT_WR)
            assert text in _wire.read_message(stream, 0)[0]["text"]
    assert w.pull() == 7


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, 70), st.integers(0, 70), st.binary(max_size=12))
def test_the_parser_gives_a_frame_or_a_protocol_error(start, length, junk):
    good = frame({"op": "exchange", "pull": [["w", 2]]}, [np.arange(2)])
    stream = io.BytesIO(good[:start] + junk + good[start + length :])
    with contextlib.suppress(ProtocolError):
        message, size = _wire.read_message(stream, 1024)
        assert isinstance(message, dict) and size <= 1024
        _wire.read_arrays(stream, [np.empty(size, np.uint8)])


def test_fuzzed_requests_leave_the_tables_alone(pserver):
    client = pserver.connect()
    w, _ = client.dense("w", np.ones(3)), client.sparse("rows", 2)
    leaves = st.sampled_from([None, -2, -1, 0, 1, 2**70, 0.5, float("nan"), "w", "rows", {}])
    values = leaves | st.lists(st.lists(leaves, min_size=2, max_size=5), max_size=2)

    @settings(derandomize=True, deadline=None, max_examples=200)
    @given(
        st.sampled_from(
            [
                "exchange",
                "declare",
                "pause",
                "save",
                "complete",
                "join",
                "snapshot",
                "read",
                "install",
            ]
        ),
        st.dictionaries(
            st.sampled_from(
                [
                    "push",
                    "stage",
                    "spec",
                    "cut",
                    "rates",
                    "edit",
                    "first",
                    "count",
                    "name",
                    "names",
                    "order",
                    "lead",
                    "store",
                    "token",
                ]
            ),
            values,
        ),
        st.integers(0, 4),
    )
    def check(op, fields, floats):
        link = client._membership.connection.links[0]
        link.send(Request({"op": op, **fields}, [np.ones(floats, np.float32)]))
        assert link.receive([])["step"] == 0

    check()
    assert (w.pull() == 1).all()


def test_a_retried_push_is_applied_once(pserver):
    client = pserver.connect()
    w = client.dense("w", 0, lr=1)
    orders = {"stage": 1, "commit": 1}
    changes = client._prepare({w: 1}, None).push.changes
    for _ in range(2):
        client._membership.connection.call(
            requests_for(orders, changes, (), client._membership.connection.shares)
        )
    assert w.pull() == -1


def test_a_push_is_not_mistaken_for_that_of_another_client_of_its_rank(pserver):
    client = pserver.connect()
    w = client.dense("w", 0, lr=1)
    client._membership.connection.links[0].interrupt()
    with pserver.connect() as other:
        other.table("w").push(1)
    assert w.push_pull(10) == -11 and client.step == 2


@pytest.mark.parametrize("committed", [0, 1])
@pytest.mark.parametrize("then", ["it rejoins", "it stays dead", "the servers stop"])
def test_a_trainer_that_dies_in_mid_push_has_pushed_all_or_nothing(
    pserver, tmp_path, committed, then
):
    server = pserver(ports_num=3, checkpoint_dir=tmp_path)
    client = pserver.connect(server)
    w, rows = client.dense("w", np.zeros(9999), lr=1), client.sparse("rows", 1, lr=1, init_scale=0)
    ids = np.arange(50)
    push = client._prepare({w: np.ones(9999), rows: (ids, np.ones((50, 1)))}, None).push
    call = client._membership.connection.call
    call(requests_for({"stage": 1}, push.changes, (), client._membership.connection.shares))
    call([Request({"op": "exchange", "commit": 1})] * committed)
    client.abandon()
    while any(shard["trainers"][0]["state"] != "lost" for shard in server.status()):
        pass
    if then == "the servers stop":
        server.stop()
        server = pserver(ports_num=2, checkpoint_dir=tmp_path)
    back = pserver.connect(server, None if then == "it stays dead" else 0)
    assert back.rank is None or back.step == committed
    assert (back.table("w").pull() == -committed).all()
    assert (back.table("rows").pull(ids) == -committed).all()


def test_a_client_that_does_not_read_holds_up_nobody(pserver):
    server, ones = pserver(num_gradient_servers=2, mode="async"), np.ones(1 << 22, np.float32)
    w, slow = pserver.connect(server, 0).dense("w", ones, lr=1), pserver.connect(server, 1)
    link, late = slow._membership.connection.links[0], np.empty_like(ones)
    link.send(Request({"op": "exchange", "pull": [["w", 0, 0, _wire.WHOLE]]}))
    link._channel.wait()
    assert (w.push_pull(ones) == 0).all()
    link.receive([late])
    assert (late == 1).all()


def test_keys(pserver):
    key = pserver.keygen()
    server = pserver(key=key)
    w = pserver.connect(server, key=key).dense("w", np.zeros(100_000), lr=1)
    for to, tried, text in [
        (server, pserver.keygen(), "got another"),
        (server, None, "expected key="),
        (None, key, "started without one"),
    ]:
        with pytest.raises(PermissionError, match=text):
            pserver.connect(to, None, key=tried)
    assert (w.push_pull(np.ones(100_000)) == -1).all()
    assert key.stat().st_mode & 0o077 == 0


def test_the_server_refuses_a_client_that_trusts_it_but_has_another_key(pserver):
    from plait.pserver._client.links import Link
    from plait.pserver._keys import tls_context

    key = pserver.keygen()
    context = tls_context(pserver.keygen(), server=False)
    context.load_verify_locations(key)
    link = Link(0, pserver(key=key).addresses[0], context, 30)
    with contextlib.closing(link), pytest.raises(ConnectionError):
        link.open()
        link.ask({"op": "hello"})

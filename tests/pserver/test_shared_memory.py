import contextlib
import os
import time
from pathlib import Path

import numpy as np
import pytest

from plait.pserver import _shared

pytestmark = pytest.mark.skipif(not _shared.AVAILABLE, reason="needs memfd")


def shared_files(pid):
    """The descriptors of the shared memory that a process holds."""
    found = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += [path] * os.readlink(path).startswith("/memfd:plait-")
    return found


@pytest.mark.parametrize("shared", [True, False])
def test_pushes_of_changing_sizes_wait_unharmed_for_their_round(pserver, shared):
    key = pserver.keygen()
    server = pserver(num_gradient_servers=2, reduce="sum", key=key)
    clients = [pserver.connect(server, rank, key=key, shared_memory=shared) for rank in (0, 1)]
    a, b = (client.sparse("rows", 3, lr=1, init_scale=0) for client in clients)
    expected = np.zeros((50_000, 3))
    for count in [1, 2000, 3, 2001, 2002, 50_000, 5000, 7]:
        a.push(np.arange(count), np.full((count, 3), count))
        clients[0].dense(f"other {count}", np.full(2 * count, 9))
        b.push([0], [[1, 1, 1]])
        expected[:count] -= count
        expected[0] -= 1
    assert (a.pull(np.arange(50_000)) == expected).all()
    assert (server.status()[0]["bytes_shared"] > expected.size * 4) == shared


def test_it_is_private_and_goes_with_its_client(pserver):
    server = pserver()
    client = pserver.connect(server)
    client.dense("w", np.ones(10_000)).pull()
    assert {path.stat().st_mode & 0o777 for path in shared_files(server.pid)} == {0o600}
    assert {path.stat().st_nlink for path in shared_files(server.pid)} == {0}
    client.abandon()
    deadline = time.monotonic() + 10
    while shared_files(server.pid):
        assert time.monotonic() < deadline


def test_a_client_that_cannot_open_it_uses_the_socket(pserver, monkeypatch):
    attach = _shared.SharedMemory.attach
    monkeypatch.setattr(_shared.SharedMemory, "attach", lambda o: attach(o | {"name": "another"}))
    server = pserver()
    w = pserver.connect(server).dense("w", np.zeros(9999), lr=1)
    assert (w.push_pull(np.ones(9999)) == -1).all()
    assert server.status()[0]["bytes_shared"] == 0 and not shared_files(server.pid)

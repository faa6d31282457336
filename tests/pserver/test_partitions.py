"""Replicas on two hosts with a cable between them. A host is a thread in a network namespace."""

import ctypes
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pserver.failovers import wait_until_whole

CLONE_NEWNET = 0x40000000


@pytest.fixture
def hosts():
    with ThreadPoolExecutor(1) as near, ThreadPoolExecutor(1) as far:
        unshare = getattr(ctypes.CDLL(None), "unshare", lambda flags: -1)
        if not shutil.which("ip") or any(
            h.submit(unshare, CLONE_NEWNET).result() for h in (near, far)
        ):
            pytest.skip("needs root, unshare and ip")
        ip(
            near,
            f"link add cable type veth peer name cable netns {on(far, threading.get_native_id)}",
        )
        for number, host in enumerate((near, far), 1):
            ip(host, f"address add 192.0.2.{number}/24 dev cable")
            ip(host, "link set lo up"), ip(host, "link set cable up")
        yield near, far


def on(host, function, *arguments, **options):
    return host.submit(function, *arguments, **options).result()


def ip(host, command):
    on(host, subprocess.run, ["ip", *command.split()], check=True)


def job(pserver, hosts, trainers_hosts):
    key = pserver.keygen()
    settings = {"nics": "cable", "key": key, "mode": "async", "num_gradient_servers": 2}
    addresses = [on(host, pserver, **settings).addresses[0] for host in hosts]
    options = {"key": key, "replicas": 2, "timeout": 2}
    clients = [
        on(h, pserver.connect, addresses, r, **options) for r, h in enumerate(trainers_hosts)
    ]
    return addresses, key, clients, [client.dense("w", 0, lr=1) for client in clients]


def test_the_host_that_has_all_the_trainers_goes_on(pserver, hosts):
    near, far = hosts
    addresses, key, _, (w, _) = job(pserver, hosts, [near, near])
    reader = on(far, pserver.connect, addresses, None, key=key, timeout=0.1).table("w")
    ip(near, "link set cable down")
    stale = far.submit(reader.pull)
    assert on(near, w.push_pull, 1) == -1
    with pytest.raises(TimeoutError, match="may be stale"):
        stale.result()
    ip(near, "link set cable up")
    assert on(far, patiently, reader.pull) == -1
    on(near, patiently, lambda: wait_until_whole(addresses, key))


def test_two_hosts_that_both_have_trainers_do_not_go_separate_ways(pserver, hosts):
    _, _, clients, tables = job(pserver, hosts, hosts)
    ip(hosts[0], "link set cable down")
    for push in [host.submit(w.push, 1) for host, w in zip(hosts, tables, strict=True)]:
        with pytest.raises(TimeoutError, match="may be stale"):
            push.result()
    ip(hosts[0], "link set cable up")
    for host, w in zip(hosts, tables, strict=True):
        assert on(host, patiently, w.pull) == 0
    assert [client.step for client in clients] == [0, 0]


def patiently(call):
    """A cable that has just been plugged in may take a moment to carry anything."""
    for _ in range(100):
        try:
            return call()
        except (TimeoutError, ConnectionError):
            time.sleep(0.1)
    return call()

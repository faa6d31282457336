"""Starting and ending servers, from Python and from the command line."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

import plait
from plait.cli._app import app
from plait.pserver import ServerError


def test_wait_and_stop(pserver):
    with pserver() as server, pytest.raises(TimeoutError, match="still running"):
        plait.pserver.wait(server, timeout=0.01)
    assert not server.running
    plait.pserver.wait(server)
    server.restart()
    os.kill(server.pid, signal.SIGKILL)
    with pytest.raises(ServerError, match="signal 9"):
        plait.pserver.wait(server, 60)


def test_a_silent_shard_is_named(pserver):
    server = pserver()
    os.kill(server.pid, signal.SIGSTOP)
    with pytest.raises(TimeoutError, match=f"shard 0 at {server.addresses[0]}"):
        pserver.connect(server, timeout=0.1)


def test_refusals_before_a_process_starts(pserver, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="in use"):
        pserver(port=taken.getsockname()[1])
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "made-up0")])
    monkeypatch.delattr(socket, "create_server")  # None of these may get as far as binding.
    for settings, text in [
        ({"nics": "nowhere"}, "an interface among lo, made-up0"),
        ({"nics": "lo0,made-up0"}, "expected key="),
        ({"key": __file__}, "a key file"),
        ({"mode": "sync", "staleness": 2}, "staleness"),
        ({"checkpoint_every": 10}, "expected checkpoint_dir="),
        ({"port": 65535, "ports_num": 2}, "below 65536"),
        ({"num_gradient_server": 0}, "at least 1"),
    ]:
        with pytest.raises(ValueError, match=text):
            pserver(**settings)


def test_the_command_serves_and_its_server_dies_with_it(pserver, tmp_path):
    key, comment = str(tmp_path / "key"), "[bold]run\x1b 12"
    assert CliRunner().invoke(app, ["pserver", "keygen", key]).exit_code == 0
    assert CliRunner().invoke(app, ["pserver", "keygen", key]).exit_code == 1
    command = [
        sys.executable,
        "-m",
        "plait",
        "pserver",
        "start",
        "--key",
        key,
        "--comment",
        comment,
    ]
    with subprocess.Popen(
        [*command, "--checkpoint-dir", tmp_path], stdout=subprocess.PIPE
    ) as parent:
        try:
            address = parent.stdout.readline().decode().strip()
            pserver.connect(address, key=key).sparse("films", 2).push([1], [[1, 1]])
            status = ["pserver", "status", address, "--key", key]
            shown = CliRunner().invoke(app, status).output
            assert r"[bold]run\x1b 12" in shown and "films" in shown
            (shard,) = json.loads(CliRunner().invoke(app, [*status, "--json"]).output)
            assert shard["trainers"] == [{"rank": 0, "state": "connected", "step": 1}]
        finally:
            parent.kill()
    deadline = time.monotonic() + 60
    while not list(tmp_path.glob("*/shard-0.npz")):  # The last thing that a server does.
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_plugin_imports_nothing_heavy():
    code = "import sys, pytest_plait; assert not {'plait', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_another_interface_in_a_namespace_of_its_own(pserver):
    isolated = ["unshare", "--net", "sh", "-ec"]
    setup = """
        ip link add near type veth peer name far
        ip address add 192.0.2.1/24 dev near
        for name in lo near far; do ip link set $name up; done
    """
    if not shutil.which("unshare") or subprocess.run([*isolated, setup]).returncode:
        pytest.skip("needs root, unshare and ip")
    code = """if True:
        import sys
        from plait.pserver import connect, start, status

        with start("near,lo", key=sys.argv[1]) as server:
            (address,) = server.addresses
            host, port = address.split(":")
            with connect(address, key=sys.argv[1]) as client:
                print(host, client.dense("w", 0, lr=1).push_pull(1))
            print(status(f"127.0.0.1:{port}", key=sys.argv[1])[0]["step"])
            try:
                connect(address)
            except PermissionError:
                print("refused")
    """
    command = [*isolated, setup + 'exec "$@"', "sh", sys.executable, "-c", code, pserver.keygen()]
    assert subprocess.check_output(command, text=True).split() == [
        "192.0.2.1",
        "-1.0",
        "1",
        "refused",
    ]

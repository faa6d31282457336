import dataclasses
import re
from ipaddress import IPv4Network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shared_folder import ROOT
from typer.testing import CliRunner

from plait.cli._app import app
from plait.cluster._hosts.file import Cluster, Host, read_cluster

SAMPLE = ROOT / "tests/data/cluster-1.toml"


def read(folder, text, name="cluster.toml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_cluster(folder / name)


def test_the_first_version_is_still_read():
    assert read_cluster(SAMPLE) == Cluster(
        hosts=(Host("node1", 4), Host("node2.lab.example", 4), Host("10.0.0.3", 8)),
        user="ml",
        ssh_options=("Port=2222",),
        python="/opt/plait/bin/python",
        network=IPv4Network("10.0.0.0/24"),
        shared="/srv/plait",
        require=("cuda", "torch"),
        mpi="system",
        path=str(SAMPLE),
    )


def test_a_file_saved_on_windows_is_the_same(tmp_path):
    cluster = read(tmp_path, SAMPLE.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert dataclasses.replace(cluster, path=str(SAMPLE)) == read_cluster(SAMPLE)


def test_the_manuals_example_is_read(tmp_path):
    page = (ROOT / "docs/cluster-setup.md").read_text(encoding="utf-8")
    assert read(tmp_path, re.search(r"```toml\n(.*?)```", page, re.S)[1]).size == 16


@pytest.mark.parametrize(
    ("text", "hosts", "user"),
    [
        ("ann@a:2\nbob@b\nc\nann@a", [("a", 3, "ann"), ("b", 1, "bob"), ("c", 1)], None),
        ("a\nb slots=2  # Two.\n\na\n", [("a", 2), ("b", 2)], None),
        ("ml@a:4\r\nml@b\r\n", [("a", 4), ("b", 1)], "ml"),
        ("a\tslots = 2 max-slots=8\nb max_slots=3", [("a", 2), ("b", 3)], None),
    ],
)
def test_hostfiles(tmp_path, text, hosts, user):
    cluster = read(tmp_path, text, "hosts")
    assert (cluster.hosts, cluster.user) == (tuple(Host(*host) for host in hosts), user)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1: hosts: missing"),
        ("hosts = []", "1: hosts: expected 1 to 1,024 hosts, got 0"),
        (f"hosts = {[f'h{n}' for n in range(1025)]}", "1: hosts: expected 1 to 1,024 hosts"),
        ('hosts = "a"', "1: hosts: expected a list"),
        ('hosts = [\n"a",\n"-oProxyCommand=b",\n]', "3: hosts: expected a host's name"),
        ('hosts = [\n"a",\n"b c",\n]', "3: hosts: expected a host's name"),
        ('hosts = [\n"a",\n"b",\n"a"]', "4: hosts: a is listed twice"),
        ('[[hosts]]\nname = "a"\n[[hosts]]\nname = "b"\nslots = 0', "5: hosts: expected a number"),
        ('[[hosts]]\nname = "a"\nuser = "b"', "3: hosts: .*put user above the first"),
        ('hosts = ["a"]\n\nsharde = "/a"', "3: sharde: unknown key; did you mean shared"),
        ('hosts = ["a"]\nshared = "~/a"', "2: shared: expected an absolute path"),
        ('hosts = ["a"]\nshared = "/a/.."', "2: shared: expected an absolute path"),
        ('hosts = ["a"]\nshared = "/a\\nb"', "2: shared: expected an absolute path"),
        ('hosts = ["a"]\nshared = /a', "2: shared: Invalid value"),
        ('hosts = ["a"]\nslots = true', "2: slots: expected a number"),
        ('hosts = ["a"]\nuser = "-l"', "2: user: expected a user's name"),
        ('hosts = ["a"]\nnetwork = "eth0"', "2: network: expected an IPv4 subnet"),
        ('hosts = ["a"]\nrequire = [\n"jax"]', "3: require: expected one of cuda"),
        ('hosts = ["a"]\nssh_options = ["-p 22"]', "2: ssh_options: expected an ssh_config line"),
        ('ssh_options = ["stricthostkeychecking no"]', "1: ssh_options: host-key checking stays"),
        ("future = 1\nversion = 2", "2: version: expected 1"),
        ("hosts = " + "[" * 5000, "1: not TOML: its brackets are nested too deeply"),
        ('hosts = ["a"]'.encode("utf-16"), "1: expected text in UTF-8"),
        ("#" * (1 << 20) + "\n", " expected a cluster file of up to 1 MiB"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_mistake_is_refused_with_its_line_and_key(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"cluster.toml:{message}"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Nothing.", "1: host: missing"),
        ("a\n-b", "2: host: expected a host's name"),
        ("a b", "1: slots: expected one host a line"),
        ("a\nb slots=two", "2: slots: expected a number"),
        ("x@a\ny@a", "2: user: expected one user"),
        ('hosts = ["a"]', "1: host: this looks like TOML"),
    ],
)
def test_a_mistake_in_a_hostfile(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"hosts:{message}"):
        read(tmp_path, text, "hosts")


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 250), st.integers(0, 8), st.text("[]{}\"'=,.#\n\r @:a1é\0", max_size=4))
def test_a_damaged_file_is_read_or_refused_by_line(tmp_path_factory, start, length, filling):
    text = SAMPLE.read_text()
    try:
        cluster = read(
            tmp_path_factory.getbasetemp(), text[:start] + filling + text[start + length :]
        )
    except ValueError as error:
        assert re.search(r"cluster.toml:\d+: ", str(error))
    else:
        assert cluster.size >= 1


@pytest.mark.parametrize("command", ["check", "setup"])
def test_the_commands_refuse_a_bad_file_in_one_line(tmp_path, command):
    path = tmp_path / "cluster.toml"
    result = CliRunner().invoke(app, ["cluster", command, str(path)])
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert "No such file" in result.output
    path.write_text("hosts = 3")
    result = CliRunner().invoke(app, ["cluster", command, str(path)])
    assert result.exit_code == 2
    assert result.output.startswith(f"{path}:1: hosts: expected a list")

"""Choosing the hosts of a job, and checking that its ranks have started there."""

import os

import pytest

from plait.cluster._hosts.file import Cluster, Host
from plait.cluster._launching.placement import Arrival, Placement, place

NODES = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]


@pytest.fixture
def allocation(tmp_path, monkeypatch):
    """Sets Slurm's variables. The path has only `tmp_path`."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))

    def allocate(programs=("scontrol", "srun"), **variables):
        for name in programs:
            (tmp_path / name).write_text(f"#!/bin/sh\necho {' '.join(NODES)}\n")
            (tmp_path / name).chmod(0o755)
        for name, value in {"JOB_ID": "1", **variables}.items():
            monkeypatch.setenv(f"SLURM_{name}", value)

    return allocate


@pytest.mark.parametrize(
    ("ranks", "variables", "expected"),
    [
        (None, {"TASKS_PER_NODE": "4(x3)"}, [1, 1, 1]),
        (2, {"TASKS_PER_NODE": "4(x3)"}, [1, 1]),
        (7, {"TASKS_PER_NODE": "4(x3)"}, [3, 2, 2]),
        (None, {"TASKS_PER_NODE": "4,1(x2)", "NTASKS": "6"}, [4, 1, 1]),
        (9, {"TASKS_PER_NODE": "4,1(x2)", "NTASKS": "6"}, [5, 2, 2]),
        (None, {"TASKS_PER_NODE": "2(x3)", "NTASKS_PER_NODE": "2"}, [2, 2, 2]),
    ],
)
def test_ranks_are_spread_over_an_allocation(allocation, ranks, variables, expected):
    allocation(**variables)
    placement = place(ranks, None)
    assert placement.hosts == tuple(map(Host, NODES, expected))
    assert placement.size == sum(expected)


def test_a_container_without_slurms_programs_runs_on_its_one_node_or_says_why_not(allocation):
    allocation(programs=(), JOB_NUM_NODES="1")
    assert place(2, None) == Placement(2, "127.0.0.1")
    allocation(programs=(), JOB_NUM_NODES="3")
    with pytest.raises(ValueError, match=r"scontrol and srun on the path.*env -u SLURM_JOB_ID"):
        place(2, None)


@pytest.mark.parametrize(
    ("arrivals", "expected"),
    [
        ([(None, "here"), ("192.0.2.1", "far"), ("192.0.2.1", "far")], []),
        (
            [(None, "here")] * 3,
            [
                "expected 1 of the ranks on localhost, got 3",
                "expected 2 of the ranks on 192.0.2.1, got 0",
            ],
        ),
        (
            [(None, "here"), ("192.0.2.1", "here"), ("192.0.2.1", "here")],
            ["expected localhost and 192.0.2.1 to be different hosts, but both are here"],
        ),
    ],
)
def test_ranks_on_the_wrong_hosts_are_noticed(arrivals, expected):
    hosts = (Host("localhost"), Host("192.0.2.1", 2))
    placement = Placement(3, "127.0.0.1", Cluster(hosts), hosts)
    causes = placement.misplaced([Arrival(*arrival) for arrival in arrivals])
    assert [cause.partition(";")[0] for cause in causes] == expected

"""The last rank starts a process in each way, and each says what part of a job it has."""

import multiprocessing
import subprocess
import sys

import pytest

import plait
from plait import cluster


def say_place():
    share = list(cluster.shard(range(10)))
    print(f"{cluster.rank()} of {cluster.size()} has {len(share)} of 10", flush=True)


def work_alone():
    assert cluster.gather("mine") == ["mine"]
    assert cluster.Embedding(5, 2, name="own")(1).shape == (2,)
    say_place()


def work_in_a_fork():
    with pytest.raises(RuntimeError, match="got a process that it started"):
        optimizer.step(plait.Gradients({weights: [1.0]}))
    work_alone()


if __name__ == "__main__" and sys.argv[1:]:
    from mpi4py import MPI

    assert MPI.COMM_WORLD.size == 1
    work_alone()
elif __name__ == "__main__":
    weights = plait.Parameter([0.0])
    optimizer = plait.distribute(plait.optim.SGD([weights]))
    if cluster.rank() == cluster.size() - 1:
        subprocess.run([sys.executable, "-W", "error", __file__, "child"], check=True)
        for method, target in [("fork", work_in_a_fork), ("spawn", work_alone)]:
            child = multiprocessing.get_context(method).Process(target=target)
            child.start()
            child.join()
            assert child.exitcode == 0
    say_place()

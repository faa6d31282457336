"""The last rank starts a process in each way, and each says what part of a job it has."""

import multiprocessing
import subprocess
import sys

import pytest

import plait
from plait import cluster

PLACE = f"{cluster.rank()} of {cluster.size()}"  # A spawned worker runs this line again.


def say_place():
    print(f"{PLACE} has {len(list(cluster.shard(range(10))))} of 10", flush=True)


def work_alone():
    assert cluster.gather("mine") == ["mine"]
    assert cluster.Embedding(5, 2, name="own")(1).shape == (2,)
    say_place()


def work_for_a_rank():
    for call in (cluster.shard, cluster.gather, cluster.broadcast):
        with pytest.raises(RuntimeError, match="by rank 1 itself, got a worker"):
            call([1])
    print(f"works for {PLACE}, and for {cluster.rank()} of {cluster.size()}", flush=True)


def work_in_a_fork():
    with pytest.raises(RuntimeError, match="got a process that it started"):
        optimizer.step(plait.Gradients({weights: [1.0]}))
    work_for_a_rank()


def run_worker(method, target):
    child = multiprocessing.get_context(method).Process(target=target)
    child.start()
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__" and sys.argv[1:]:
    from mpi4py import MPI

    assert MPI.COMM_WORLD.size == 1
    work_alone()
    run_worker("spawn", work_alone)
elif __name__ == "__main__":
    weights = plait.Parameter([0.0])
    optimizer = plait.distribute(plait.optim.SGD([weights]))
    if cluster.rank() == cluster.size() - 1:
        subprocess.run([sys.executable, "-W", "error", __file__, "child"], check=True)
        run_worker("fork", work_in_a_fork)
        run_worker("spawn", work_for_a_rank)
        run_worker("forkserver", work_for_a_rank)
    say_place()

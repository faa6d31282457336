"""`train.py OUT [--via pserver]` trains a small model, and saves rank 0's weights to OUT.

Whatever the job, they equal those of `train.py OUT --as-ranks N`: one process, on N batches a step.
There are too few batches to go round, and batches use different heads and rows.
"""

import argparse
import contextlib
import hashlib
import os
import signal
import time
from pathlib import Path

import numpy as np

import plait
from plait import cluster, nn

EPOCHS, BATCHES = 2, 7


class Model(nn.Module):
    def __init__(self):
        self.words = nn.Embedding(50, 6)
        self.users = cluster.Embedding(2000, 6, name="users")
        self.heads = [nn.Linear(6, 3) for _ in range(4)]

    def loss(self, number, dropout=0):
        draw = np.random.default_rng(number).integers
        losses = []
        for _ in range(4):
            vector = self.words(draw(50, size=3)).sum(0) + self.users(int(draw(5)))
            vector = plait.dropout(vector + self.users(draw(2000, size=2)).sum(0), dropout)
            losses.append(plait.cross_entropy(self.heads[number % 4](vector), int(draw(3))))
        return plait.add_n(losses)


def kill_servers(count):
    """Kill some of those that this rank's supervisor runs, once every row has both its copies."""
    addresses, key = os.environ["PLAIT_SERVERS"], os.environ["PLAIT_SERVER_KEY"]
    while True:
        with contextlib.suppress(OSError):  # A replacement may not be listening yet.
            shards = plait.pserver.status(addresses, key=key)
            if all(shard["copies"] == 2 and not shard["catching_up"] for shard in shards):
                break
        time.sleep(0.05)
    children = Path(f"/proc/{os.getppid()}/task/{os.getppid()}/children")
    servers = sorted(set(map(int, children.read_text().split())) - {os.getpid()})
    for pid in servers[:count]:
        os.kill(pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    parser.add_argument("--via", default="mpi")
    parser.add_argument("--as-ranks", type=int, default=1)
    parser.add_argument("--dropout", type=float, default=0)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--die-at", type=int, help="The step at which rank 1 dies, the first time.")
    parser.add_argument("--kill", nargs="*", default=[], help="Servers to kill: RANK:STEP:COUNT.")
    options = parser.parse_args()

    plait.seed(cluster.rank())  # Only rank 0's weights count.
    model = Model()
    optimizer = plait.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
    state = {"model": model, "optimizer": optimizer}
    if options.checkpoint and cluster.rank() == 0 and options.checkpoint.exists():
        plait.load(state, options.checkpoint)
    plait.distribute(optimizer, via=options.via)
    print("from step", optimizer.steps)

    together = options.as_ranks
    batches = [range(BATCHES)[start : start + together] for start in range(0, BATCHES, together)]
    steps_an_epoch = -(-len(batches) // cluster.size())
    while optimizer.steps < EPOCHS * steps_an_epoch:
        done = optimizer.steps % steps_an_epoch
        for numbers in cluster.shard(batches[done * cluster.size() :]):
            if optimizer.steps == options.die_at and os.environ["PLAIT_RESTART"] == "0":
                cluster.barrier()  # Rank 0 may still be saving the last step.
                if cluster.rank() == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
            for kill in options.kill if os.environ.get("PLAIT_RESTART") == "0" else []:
                rank, step, count = map(int, kill.split(":"))
                if (rank, step) == (cluster.rank(), optimizer.steps):
                    kill_servers(count)
            optimizer.lr = 0.05 / (1 + optimizer.steps)
            with plait.Graph(seed=optimizer.steps):
                losses = [model.loss(number, options.dropout) for number in numbers]
                optimizer.step(plait.grad(plait.add_n(losses) / len(losses)))
            if options.checkpoint and cluster.rank() == 0:
                plait.save(state, options.checkpoint)

    weights = b"".join(array.tobytes() for array in model.state_dict().values())
    assert len(set(cluster.gather(hashlib.sha256(weights).digest()))) == 1, "the ranks have drifted"
    if cluster.rank() == 0:
        plait.save(model, options.out)


if __name__ == "__main__":
    main()

"""`resume.py N` steps two optimizers on the servers up to step N, and prints where they stand.

With a second argument, it then fails in a step that only rank 0 has pushed.
"""

import os
import sys
import time

import plait
from plait import cluster, pserver

a, b, c = (plait.Parameter([1.0]) for _ in range(3))
rows = cluster.Embedding(3, 1, name="rows")
groups = [{"params": a, "lr": 0.3}, b]
first = plait.distribute(plait.optim.Adam(groups, lr=0.1))  # The options choose the servers.
second = plait.distribute(plait.optim.SGD(rows.parameters(), lr=0.1, momentum=0.5), via="pserver")
second.parameters = [*second.parameters, c]
cluster.barrier()
while first.steps < int(sys.argv[1]):
    if first.steps == 1:
        first.weight_decay, first.clip, first.lr = 0.1, 0.5, 0.2
        first.groups[0].lr, first.groups[0].weight_decay = 0.05, 0.7
    for optimizer in [first] if first.steps % 2 else [first, second]:
        with plait.Graph():
            optimizer.step(plait.grad(plait.square(a + b + c + rows(1) * first.steps).sum()))
if sys.argv[2:]:
    if cluster.rank() == 1:
        key, addresses = os.environ["PLAIT_SERVER_KEY"], os.environ["PLAIT_SERVERS"]

        def leave_after_rank_zero(*_):
            while len({t["step"] for t in pserver.status(addresses, key=key)[0]["trainers"]}) < 2:
                time.sleep(0.01)
            os._exit(3)

        pserver.Optimizer.step = leave_after_rank_zero
    first.step(plait.Gradients({a: [100.0]}))
print(first.steps, second.steps, a.item(), b.item(), c.item(), rows(1).item())

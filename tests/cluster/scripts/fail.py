"""Trains for ever, beside a helper process. With an argument, the last rank runs it in step 3."""

import itertools
import os
import subprocess
import sys

import plait
from plait import cluster

weights = plait.Parameter([0.0] * 1000)
via = "pserver" if os.environ["PLAIT_SERVERS"] else "mpi"
optimizer = plait.distribute(plait.optim.SGD([weights]), via=via)
helper = subprocess.Popen(["sleep", "300"], start_new_session=True)
print(os.getpid(), os.getppid(), helper.pid)
for step in itertools.count():
    if step == 3 and cluster.rank() == cluster.size() - 1 and sys.argv[1:]:
        exec(sys.argv[1])
    optimizer.step(plait.Gradients({weights: [1.0] * 1000}))

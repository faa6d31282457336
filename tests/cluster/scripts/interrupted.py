"""Steps flat out until a signal, and then saves. Rank 0 saves well after the others have.

Of every three ranks, one ends normally after it has saved, and the others end by an exception.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import plait
from plait import cluster

weights = plait.Parameter(np.zeros(300_000))
optimizer = plait.distribute(plait.optim.SGD([weights], lr=1))
gradients = plait.Gradients({weights: np.ones(weights.shape)})
helper = subprocess.Popen(["sleep", "300"], start_new_session=True)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
try:
    while True:
        optimizer.step(gradients)
        if optimizer.steps == 3:
            print(os.getpid(), os.getppid(), helper.pid)
except (KeyboardInterrupt, SystemExit):
    time.sleep(0 if cluster.rank() else 1)
    assert (weights.numpy() == -optimizer.steps).all()
    Path(f"saved by {cluster.rank()}").touch()
    if cluster.rank() % 3 != 2:
        raise

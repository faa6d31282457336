"""Rank 1 catches an error from the middle of a step, and goes on until rank 0 has heard of it."""

import time
from pathlib import Path
from unittest import mock

import plait
from plait import cluster
from plait.cluster._training.communicator import Communicator

weights = plait.Parameter([0.0])
optimizer = plait.distribute(plait.optim.SGD([weights]))
if cluster.rank() == 1:
    Communicator.sum_in_place = mock.Mock(side_effect=MemoryError("no room"))
try:
    optimizer.step(plait.Gradients({weights: [1.0]}))
except MemoryError:
    while not Path("heard").exists():
        time.sleep(0.01)
    print("rank 0 was not left waiting")
except RuntimeError as error:
    print(error)
    Path("heard").touch()

from collections import deque
from typing import NamedTuple

import numpy as np

_LATEST = 4096


class BatcherStats(NamedTuple):
    """What `Batcher.stats` gives.

    `queued` and `running` count the requests there are now. `completed`, `failed`, `cancelled`
    (which includes timeouts) and `refused` count those since the start. Batch sizes are the numbers
    of requests in the latest 4,096 rounds. Latencies are in seconds, from acceptance to answer,
    over the latest 4,096 answers. Sizes and latencies are 0 until there is one.
    """

    queued: int
    running: int
    completed: int
    failed: int
    cancelled: int
    refused: int
    mean_batch: float
    largest_batch: int
    median_latency: float
    p99_latency: float


class Tally:
    """A batcher's history, in bounded memory."""

    def __init__(self) -> None:
        self.outcomes = {"completed": 0, "failed": 0, "cancelled": 0, "refused": 0}
        self.batch_sizes: deque[int] = deque(maxlen=_LATEST)
        self.latencies: deque[float] = deque(maxlen=_LATEST)

    def stats(self, queued: int, running: int) -> BatcherStats:
        sizes = self.batch_sizes or [0]
        median, p99 = np.percentile(self.latencies or [0], [50, 99]).tolist()
        return BatcherStats(
            queued=queued,
            running=running,
            **self.outcomes,
            mean_batch=sum(sizes) / len(sizes),
            largest_batch=max(sizes),
            median_latency=median,
            p99_latency=p99,
        )

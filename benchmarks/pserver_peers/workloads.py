"""What the parameter server's peers share. A round pushes a gradient and pulls the result."""

import statistics
import time
from collections.abc import Callable

FLOATS = {"dense": 4 << 20, "small": 1 << 10}  # Each way.
TABLE_ROWS, ROWS, WIDTH = 1_000_000, 2048, 64  # A sparse round moves ROWS rows each way.


def rounds_a_second(step: Callable[[], object], warm_up: float = 0.3) -> float:
    """The median of three timings, after `warm_up` seconds that are not timed."""

    def rate(seconds: float) -> float:
        rounds, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            step()
            rounds += 1
        return rounds / elapsed

    rate(warm_up)
    return statistics.median(rate(0.7) for _ in range(3))

"""How the time and memory of a graph grow with its size: record, forward, backward and free.

Each run has a fresh process, so that small and large graphs alike pay for their first pages.
"""

import multiprocessing
import time
from pathlib import Path

import numpy as np

import plait

SMALL, LARGE = 100_000, 1_000_000
RUNS = 25  # Fresh pages cost a virtual machine very different times from run to run.


def chain(w: plait.Tensor, nodes: int) -> plait.Tensor:
    """Nothing can be batched."""
    x = plait.zeros(w.shape)
    for _ in range(nodes // 2):
        x = plait.tanh(x + w)
    return x


def tree(w: plait.Tensor, nodes: int) -> plait.Tensor:
    """Each level is one batch."""
    level = [w * 0.5 for _ in range(nodes // 2)]
    while len(level) > 1:
        level = [plait.add_n(level[at : at + 2]) for at in range(0, len(level), 2)]
    return level[0]


MODELS = {"chain": chain, "tree": tree}


def peak_bytes() -> int:
    """Not from `getrusage`, whose figure starts at the parent's."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def run(model: str, nodes: int) -> tuple[float, int]:
    w = plait.Parameter(np.full(16, 0.1))
    start, before = time.perf_counter(), peak_bytes()
    with plait.Graph() as graph:
        plait.grad(MODELS[model](w, nodes).sum())
    graph.close()
    return time.perf_counter() - start, peak_bytes() - before


def main() -> None:
    print(f"| Graph | {SMALL:,} nodes | {LARGE:,} nodes | Time ratio | Memory ratio |")
    print("|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for model in MODELS:
            runs = [[pool.apply(run, (model, n)) for n in (SMALL, LARGE)] for _ in range(RUNS)]
            small, large = np.median(runs, axis=0)
            cells = [
                f"{seconds * 1e3:.0f} ms, {size / 1e6:.0f} MB" for seconds, size in (small, large)
            ]
            cells += [f"{ratio:.1f}" for ratio in large / small]
            print(f"| {model} | {' | '.join(cells)} |")
    print(f"\nThese are medians of {RUNS} runs, on {plait.instruction_set()} kernels.")


if __name__ == "__main__":
    main()

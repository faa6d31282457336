"""Every operation, layer and optimizer beside eager PyTorch, on one core, small and large.

    python benchmarks/sweep/run.py [--only REGEX] [--modes MODE ...] [--scale FACTOR] [--growth]

A cell is plait's speed over PyTorch's, by the least processor time of a few turns. PyTorch takes a
batch's examples one by one, as plait's user writes them. To hold both to AVX2, set PLAIT_ISA=avx2,
ATEN_CPU_CAPABILITY=avx2, ONEDNN_MAX_CPU_ISA=AVX2 and MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import argparse
import math
import re
import statistics
import sys
import time

import torch
from rows import ROWS
from sides import BATCH, MODES, Plait, Torch, examples_of

import plait

SIZES = 16, 201, 1000
TURNS, SECONDS_A_TURN = 3, 0.003


def least_times(*sides):
    """Each side's quickest call. They take turns, so that a slow spell hits them all."""
    best = [math.inf] * len(sides)
    for _ in range(TURNS):
        for number, side in enumerate(sides):
            start = now = time.thread_time()
            # The clock is slow to read, so quick calls are timed several at once.
            calls = 1
            while now - start < SECONDS_A_TURN:
                before = now
                for _ in range(calls):
                    side()
                now = time.thread_time()
                best[number] = min(best[number], (now - before) / calls)
                calls *= 2 if now - before < 1e-4 else 1
    return best


def times(row, mode, n):
    """plait's and PyTorch's, or None if the row has nothing to do in this mode."""
    lengths = [2 + n * k // BATCH**2 + k % 3 for k in range(BATCH)] if mode == "batch" else [n]
    given = list(examples_of(row, lengths, n)), n, mode
    theirs = Torch(row, *given)
    if (theirs.steps and mode != "train") or (theirs.trains and not theirs.has_gradient()):
        return None
    return least_times(Plait(row, *given), theirs)


def compare(rows, mode, sizes, options):
    """Prints one table, and gives its ratios."""
    table = {row.name: [times(row, mode, n) for n in sizes] for row in rows}
    ratios = {
        name: [theirs / ours for ours, theirs in cells]
        for name, cells in table.items()
        if all(cells)
    }
    if not ratios:
        return []
    print(f"\n| x PyTorch: {MODES[mode]} |", *(f"n = {n} |" for n in sizes), "plait, µs |")
    print("|---" * (len(sizes) + 2) + "|")
    for name in sorted(ratios, key=lambda name: min(ratios[name]))[: options.worst]:
        own = ", ".join(f"{1e6 * ours:.0f}" for ours, _ in table[name])
        print(f"| `{name}` |", *(f"{ratio:.2f} |" for ratio in ratios[name]), own, "|")
    cells = [ratio for found in ratios.values() for ratio in found]
    print(
        f"\nGeometric mean {statistics.geometric_mean(cells):.2f}; "
        f"{sum(ratio < 0.95 for ratio in cells)} of {len(cells)} cells are below 0.95.",
        flush=True,
    )
    return cells


def cost(row, mode, length, n):
    """plait's time, and the most memory that its graph held."""
    pool = plait.memory.Pool()
    side = Plait(row, list(examples_of(row, [length], n)), n, mode, pool=pool)
    return least_times(side)[0], max(pool.stats().peak, 1)


def print_growth(rows, n, worst):
    found = []
    for row in rows:
        mode = (
            "train"
            if Torch(row, list(examples_of(row, [2], n)), n, "train").has_gradient()
            else "infer"
        )
        small, large = (cost(row, mode, length, n) for length in (n, 10 * n))
        found.append(
            (row.name, *(b / a / 10**row.growth for a, b in zip(small, large, strict=True)))
        )
    print(f"| From {n} rows to {10 * n}, over the growth of the work | Time | Memory |")
    print("|---|---|---|")
    for name, seconds, memory in sorted(found, key=lambda row: -max(row[1:]))[:worst]:
        print(f"| `{name}` | {seconds:.2f} | {memory:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a pattern that selects rows")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--worst", type=int, help="list only this many rows of each table")
    parser.add_argument("--at-least", type=float, default=0, help="fail if a cell is below this")
    parser.add_argument(
        "--growth", action="store_true", help="compare plait with itself at ten times the length"
    )
    options = parser.parse_args()
    plait.set_num_threads(1)
    torch.set_num_threads(1)
    rows = [row for row in ROWS if re.search(options.only, row.name)]
    if not rows:
        sys.exit(f"Expected a pattern that matches some row, got {options.only!r}")
    sizes = [max(5, round(n * options.scale)) for n in SIZES]
    if options.growth:
        return print_growth(rows, sizes[1], options.worst)
    cells = [cell for mode in options.modes for cell in compare(rows, mode, sizes, options)]
    sys.exit(min(cells, default=math.inf) < options.at_least)


if __name__ == "__main__":
    main()

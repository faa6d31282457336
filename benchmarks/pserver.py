"""The parameter server's rounds a second on loopback, update included, and its memory."""

import argparse
import itertools
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from plait import pserver

PEERS = Path(__file__).with_name("pserver_peers")
FLOATS = {"dense": 4 << 20, "small": 1 << 10}
TABLE_ROWS, ROWS, WIDTH = 1_000_000, 2048, 64


def rate(step: Callable[[], object], seconds: float) -> float:
    rounds, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        step()
        rounds += 1
    return rounds / elapsed


def workload(client: pserver.Client, name: str) -> Callable[[], object]:
    if name in FLOATS:
        ones = np.ones(FLOATS[name], np.float32)
        dense = client.dense(name, ones, lr=0.01)
        return lambda: dense.push_pull(ones)
    table, gradients = client.sparse(name, WIDTH, lr=0.01), np.ones((ROWS, WIDTH), np.float32)
    for ids in np.split(np.arange(TABLE_ROWS), 100):
        table.pull(ids)
    shuffled = np.random.default_rng(0).permutation(TABLE_ROWS)
    batches = itertools.cycle(shuffled[: TABLE_ROWS // ROWS * ROWS].reshape(-1, ROWS))
    return lambda: table.push_pull(next(batches), gradients, next(batches))


def one_trainer(key: Path | None) -> dict[str, float]:
    rates = {}
    with pserver.start(key=key) as server, pserver.connect(server.addresses, key=key) as client:
        for name in ("dense", "small", "sparse"):
            step = workload(client, name)
            rate(step, 0.3)
            rates[name] = statistics.median(rate(step, 0.5) for _ in range(3))
    return rates


def peer(python: str, script: str) -> dict[str, float]:
    output = subprocess.check_output([python, PEERS / script], stderr=subprocess.DEVNULL)
    return json.loads(output.splitlines()[-1])


def train(addresses: list[str], rank: int, rounds: int, start_line) -> tuple[float, float]:
    with pserver.connect(addresses, rank) as client:
        step = workload(client, "small")
        start_line.wait(60)
        start = time.monotonic()
        for _ in range(rounds):
            step()
        return start, time.monotonic()


def show_wire(python: str, turns: int = 5) -> None:
    """The four take turns, so that a slow spell of the machine falls on all of them."""
    with tempfile.TemporaryDirectory() as folder:
        pserver.keygen(key := Path(folder, "key"))
        scripts = [(sys.executable, "raw_tcp.py"), (python, "torch_rpc.py")]
        runs = [
            [one_trainer(None), *itertools.starmap(peer, scripts), one_trainer(key)]
            for _ in range(turns)
        ]
    ours, wire, rpc, secure = (
        {name: statistics.median(run[name] for run in own) for name in own[0]}
        for own in zip(*runs, strict=True)
    )
    print("| Rounds a second | plait | Bare TCP | PyTorch RPC | Of TCP | Times RPC | plait, TLS |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, speed in ours.items():
        print(
            f"| {name} | {speed:,.0f} | {wire[name]:,.0f} | {rpc[name]:,.0f} "
            f"| {speed / wire[name]:.0%} | {speed / rpc[name]:.1f} | {secure[name]:,.0f} |"
        )


def show_trainers() -> None:
    print("\n| Trainers | Small pushes a second, sync | async |\n|--:|--:|--:|")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(16) as pool:
        for count in (1, 2, 4, 8, 16):
            cells, rounds = [], 3200 // count
            for mode in ("sync", "async"):
                with pserver.start(num_gradient_servers=count, mode=mode) as server:
                    line = manager.Barrier(count)
                    jobs = [(server.addresses, rank, rounds, line) for rank in range(count)]
                    times = np.array(pool.starmap(train, jobs, chunksize=1))
                cells.append(f"{count * rounds / np.ptp(times):,.0f}")
            print(f"| {count} | {' | '.join(cells)} |")


def show_memory() -> None:
    rows = 10_000_000
    with pserver.start() as server, pserver.connect(server.addresses) as client:
        table = client.sparse("rows", WIDTH)
        for ids in np.split(np.arange(rows) * 7919, 1000):
            table.pull(ids)
        peak = server.status()[0]["peak_memory"]
    print(
        "\n| Rows of 64 floats, SGD | The server's peak memory | Times their bytes |\n|--:|--:|--:|"
    )
    print(f"| {rows:,} | {peak / 1e9:.2f} GB | {peak / (rows * WIDTH * 4):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--only", choices=["wire", "trainers", "memory"])
    options = parser.parse_args()
    parts = {
        "wire": lambda: show_wire(options.peers),
        "trainers": show_trainers,
        "memory": show_memory,
    }
    for name, show in parts.items():
        if options.only in (None, name):
            show()


if __name__ == "__main__":
    main()

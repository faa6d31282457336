"""The parameter server's rounds a second on loopback, update included, and its memory."""

import argparse
import contextlib
import filecmp
import itertools
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from plait import pserver

HERE = Path(__file__).resolve()
PEERS = HERE.with_name("pserver_peers")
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


def one_trainer(
    key: Path | None = None, servers: int = 1, mode: str = "sync", **options: int
) -> dict[str, float]:
    """In async mode the job has a second trainer, which is idle, so the copies need an order."""
    rates, trainers = {}, 1 if mode == "sync" else 2
    with contextlib.ExitStack() as cleanup:
        start = partial(pserver.start, key=key, mode=mode, num_gradient_servers=trainers)
        addresses = [cleanup.enter_context(start()).addresses[0] for _ in range(servers)]
        client = cleanup.enter_context(pserver.connect(addresses, key=key, **options))
        for name in ("dense", "small", "sparse"):
            step = workload(client, name)
            rate(step, 0.3)
            rates[name] = statistics.median(rate(step, 0.5) for _ in range(3))
    return rates


def peer(python: str, script: str | Path, *arguments: str) -> dict[str, float]:
    output = subprocess.check_output(
        [python, PEERS / script, *arguments], stderr=subprocess.DEVNULL
    )
    return json.loads(output.splitlines()[-1])


def train(addresses: list[str], rank: int, rounds: int, start_line) -> tuple[float, float]:
    with pserver.connect(addresses, rank) as client:
        step = workload(client, "small")
        start_line.wait(60)
        start = time.monotonic()
        for _ in range(rounds):
            step()
        return start, time.monotonic()


def compare(
    sides: dict[str, Callable[[], dict[str, float]]], ratios: list[tuple[str, str]], turns: int
) -> None:
    """The sides take turns, so that a slow spell of the machine falls on all of them."""
    runs = [{side: run() for side, run in sides.items()} for _ in range(turns)]
    print("\n| Rounds a second | dense | small | sparse |\n|---|--:|--:|--:|")
    names = "dense", "small", "sparse"
    for side in sides:
        cells = [f"{statistics.median(run[side][name] for run in runs):,.0f}" for name in names]
        print(f"| {side} | {' | '.join(cells)} |")
    for ours, theirs in ratios:
        each = [sorted(run[ours][name] / run[theirs][name] for run in runs) for name in names]
        cells = [f"{statistics.median(r):.2f} ({r[0]:.2f} to {r[-1]:.2f})" for r in each]
        print(f"| {ours} / {theirs} | {' | '.join(cells)} |")


def show_wire(python: str, turns: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pserver.keygen(key := Path(folder, "key"))
        sides = {
            "PyTorch RPC": partial(peer, python, "torch_rpc.py"),
            "plait": one_trainer,
            "plait, socket": partial(one_trainer, shared_memory=False),
            "plait, TLS": partial(one_trainer, key, shared_memory=False),
            "Bare TCP": partial(peer, sys.executable, "raw_tcp.py"),
        }
        compare(sides, [("plait", "PyTorch RPC")], turns)


def show_baseline(baseline: str | None, turns: int) -> None:
    for count in ("1", "2") if baseline else ():
        pythons = {f"plait on {count}": sys.executable, "the baseline": baseline}
        arguments = HERE, "--only", "rates", "--servers", count
        sides = {side: partial(peer, python, *arguments) for side, python in pythons.items()}
        compare(sides, [tuple(sides)], turns)


def show_replicas(turns: int) -> None:
    for mode in ("sync", "async"):
        sides = {
            f"{name}, {mode}": partial(one_trainer, servers=2, mode=mode, replicas=replicas)
            for replicas, name in [(1, "One copy"), (2, "Two copies")]
        }
        compare(sides, [tuple(sides)], turns)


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


def peak_memory(pid: int | str = "self") -> int:
    """Not from `getrusage`, whose figure starts at the parent's."""
    status = Path(f"/proc/{pid}/status").read_text().split()
    return int(status[status.index("VmHWM:") + 1]) << 10


def show_export(rows: int = 10_000_000) -> None:
    """The client's figure is its peak so far, so each covers the steps before it too."""
    batches = np.split(np.arange(rows) * 7919, 1000)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as cleanup:
        folder, start = Path(name), peak_memory()
        first = cleanup.enter_context(pserver.start(checkpoint_dir=folder / "checkpoints"))
        second = cleanup.enter_context(pserver.start())
        client, other = (
            cleanup.enter_context(pserver.connect(s.addresses)) for s in (first, second)
        )
        table = client.sparse("rows", WIDTH)
        for ids in batches:
            table.push(ids, np.sin(ids[:, None], dtype=np.float32).repeat(WIDTH, axis=1))
        full = peak_memory(first.pid)
        share = full / (4 * rows * WIDTH)
        print(f"\n{rows:,} rows take {full / 1e9:.2f} GB, which is {share:.2f} of their bytes.")
        print("\n| | Seconds | The client's extra MB | The server's |\n|---|--:|--:|--:|")

        def measure(label: str, action: Callable[[], object], server: pserver.Server) -> None:
            began = time.perf_counter()
            action()
            seconds, extra = time.perf_counter() - began, max(peak_memory(server.pid) - full, 0)
            own = peak_memory() - start
            print(f"| {label} | {seconds:.0f} | {own / 1e6:.0f} | {extra / 1e6:.0f} |")

        live, saved = folder / "live", folder / "saved"
        measure("Export from the server", partial(pserver.export, first.addresses, live), first)
        measure("Import", partial(other.load, live), second)
        copy = other.table("rows")
        assert all((copy.pull(ids) == table.pull(ids)).all() for ids in batches)
        client.checkpoint()
        measure(
            "Export from a checkpoint",
            partial(pserver.export, folder / "checkpoints", saved),
            first,
        )
        assert filecmp.cmp(live, saved, shallow=False)
        first.kill()  # Stopping would write another checkpoint.


def show_cap(cap: int = 100_000, batch: int = 10_000) -> None:
    print(f"\n| New ids pushed, with max_rows={cap:,} | The server's peak MB |\n|--:|--:|")
    with pserver.start() as server, pserver.connect(server.addresses) as client:
        table, gradients = client.sparse("rows", WIDTH, max_rows=cap), np.ones((batch, WIDTH), "f")
        for end in range(batch, 200 * cap + 1, batch):
            table.push(np.arange(end - batch, end), gradients)
            if end in (2 * cap, 20 * cap, 200 * cap):
                print(f"| {end:,} | {peak_memory(server.pid) / 1e6:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--baseline", help="a Python that has another version of plait")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--servers", type=int, default=1, help="for --only rates")
    parser.add_argument(
        "--only", choices=["wire", "baseline", "replicas", "trainers", "cap", "export", "rates"]
    )
    options = parser.parse_args()
    if options.only == "rates":
        print(json.dumps(one_trainer(servers=options.servers)))
    parts = {
        "wire": partial(show_wire, options.peers, options.turns),
        "baseline": partial(show_baseline, options.baseline, options.turns),
        "replicas": partial(show_replicas, options.turns),
        "trainers": show_trainers,
        "cap": show_cap,
        "export": show_export,
    }
    for name, show in parts.items():
        if options.only in (None, name):
            show()


if __name__ == "__main__":
    main()

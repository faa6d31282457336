"""Run random operations, kill servers and trainers, fail over, and run the tests side by side.

The random operations and the kills run on both transports. While processes are killed, each
trainer subtracts 1 from its own column of every row, once a step. So every row must hold minus each
trainer's step, or a push was lost, torn or applied twice.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import failovers
import numpy as np
import random_operations

from plait import pserver
from plait.pserver._server.checkpoint import CheckpointFolder
from plait.pserver._server.restoring import OpenCheckpoint

TRAINERS, ROWS, PATIENCE = 2, 20_000, 60
IDS = np.arange(200) * 977


def train(addresses, rank, transport, replicas):
    rank, shared = int(rank), transport == "shared-memory"
    client = pserver.connect(addresses, rank, shared_memory=shared, replicas=int(replicas))
    gradient = np.zeros((ROWS, TRAINERS), np.float32)
    gradient[:, rank] = 1
    while True:
        with contextlib.suppress(pserver.RestoredError):
            dense = client.dense("dense", 0 * gradient, lr=1)
            sparse = client.sparse("sparse", TRAINERS, lr=1, init_scale=0)
            while True:
                push = {dense: gradient, sparse: (IDS, gradient[: len(IDS)])}
                for weights in client.exchange(push, {dense: None, sparse: IDS}).values():
                    assert (weights[:, rank] == -client.step).all(), (client.step, weights)


def saved_step(folder):
    """The step of the newest finished checkpoint, once its contents have proved right."""
    while (latest := folder.latest()) is not None:
        try:
            with OpenCheckpoint(latest) as saved:
                tables, steps = saved.load(0, 1), saved.steps
        except pserver.ServerError:
            time.sleep(0.1)
            if latest.finished():  # Or else it was pruned while it was being read.
                raise
            continue
        for weights in (tables["dense"].read(None), tables["sparse"].read(IDS)):
            assert (weights == -np.array(steps)).all(), (latest, steps, weights)
        return saved.step
    return 0


def kill_rounds(mode, transport, rounds, chance, replicas=1):
    """It waits for no replacement to catch up, so with replicas it loses every copy at times."""
    kills = collections.Counter()
    with contextlib.ExitStack() as cleanup:
        folder = CheckpointFolder(cleanup.enter_context(tempfile.TemporaryDirectory()))
        settings = {"num_gradient_servers": TRAINERS, "mode": mode, "reduce": "sum"}
        settings |= {"checkpoint_dir": folder.path, "checkpoint_every": 10}
        servers = [cleanup.enter_context(pserver.start(ports_num=n, **settings)) for n in (2, 1)]
        addresses = ",".join(address for server in servers for address in server.addresses)

        def launch(rank):
            command = [sys.executable, __file__, "--trainer", addresses, str(rank), transport]
            command.append(str(replicas))
            trainer = cleanup.enter_context(subprocess.Popen(command))
            cleanup.callback(trainer.kill)
            return trainer

        def until(condition, pause):
            deadline = time.monotonic() + PATIENCE
            while not condition():
                assert all(trainer.poll() is None for trainer in trainers), "a trainer failed"
                assert time.monotonic() < deadline, f"no progress: {pserver.status(addresses)}"
                time.sleep(pause)

        def progressed():
            step = saved_step(folder)
            assert step >= saved, "a finished checkpoint was lost"
            present = [t["state"] == "connected" for t in servers[-1].status()[0]["trainers"]]
            return step > saved and all(present)

        def writing():
            with contextlib.suppress(FileNotFoundError):
                return any(True for _ in folder.path.glob(f"run-{folder.latest().run}-*/.*.tmp"))

        trainers, saved = [launch(rank) for rank in range(TRAINERS)], 0
        for _ in range(rounds):
            until(progressed, 0.02)
            time.sleep(chance.uniform(0, 0.05))
            saved = saved_step(folder)
            victim = chance.choice(["server", "trainer", "server in mid-checkpoint"])
            if victim == "trainer":
                rank = chance.randrange(TRAINERS)
                trainers[rank].kill()
                trainers[rank] = launch(rank)
            else:
                if victim != "server":
                    until(writing, 0.0005)
                server = chance.choice(servers)
                server.kill()
                server.restart()
            kills[victim] += 1
            assert saved_step(folder) >= saved, "a finished checkpoint was lost"
            saved = saved_step(folder)
        until(progressed, 0.02)
    print(
        f"{mode} on {transport}, replicas={replicas}: reached step {saved:,}, through kills of "
        f"{dict(kills)}",
        flush=True,
    )


def run_suites(copies, *options):
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parent, *options]
        runs = [
            subprocess.Popen([*command, f"--basetemp={scratch}/{copy}"], stdout=subprocess.PIPE)
            for copy in range(copies)
        ]
        outputs = [run.communicate()[0].decode() for run in runs]
    assert not any(run.returncode for run in runs), "\n".join(outputs)
    return time.monotonic() - start


def parts(options):
    """Each is a function, and its arguments."""
    transports, seed, modes = random_operations.TRANSPORTS, options.seed, ("sync", "async")
    scale, rounds = (1, 3) if options.short else (10, 25)
    if options.only in (None, "replicas"):
        jobs = [job for job in random_operations.JOBS if "replicas" in job]
        for job, transport in zip(jobs, [*transports, *reversed(transports)], strict=True):
            mode, _, shards = random_operations.JOBS[job]
            yield failovers.run, mode, len(shards), transport, 3 * scale, random.Random(seed)
            yield random_operations.run, job, transport, 100 * scale, seed
    if options.only in (None, "kills"):
        for mode, transport in itertools.product(modes, transports):
            yield kill_rounds, mode, transport, rounds, random.Random(seed)
        for mode, transport in zip(modes, transports, strict=True):
            yield kill_rounds, mode, transport, rounds, random.Random(seed), 2
    if options.only in (None, "operations"):
        for job, transport in itertools.product(random_operations.JOBS, transports):
            if "replicas" not in job:
                yield random_operations.run, job, transport, 125 * scale, seed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="a tenth as much, and no suites")
    parser.add_argument("--only", choices=["operations", "kills", "replicas", "suites"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trainer", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trainer:
        train(*options.trainer)
    # Much of each part is spent waiting, so the short form runs two at a time.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1 + options.short, context) as pool:
        for part in [pool.submit(*call) for call in parts(options)]:
            part.result()
    if options.only == "suites" or not (options.only or options.short):
        for _ in range(1 if options.short else 5):
            print(f"Four copies of the suite at once: {run_suites(4):.0f} s", flush=True)
        if not options.short:
            print(f"One copy in series: {run_suites(1):.0f} s")
            print(f"One copy in parallel: {run_suites(1, '-n', 'auto'):.0f} s")


if __name__ == "__main__":
    main()

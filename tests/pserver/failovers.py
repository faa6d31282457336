"""Kill and cut off one server of a replicated job at a time, while trainer processes run freely.

Each trainer subtracts 1 from its own column of every row, once a step, and checks every pull
against its step. It also pushes noise to tables under Adam, whose copies agree to the last bit only
if they apply the same pushes in the same order. No trainer may see any error.
"""

import collections
import contextlib
import multiprocessing
import os
import signal
import time

import numpy as np

from plait import pserver
from plait.pserver._client.rounds import Share, requests_for

TRAINERS, ROWS, PATIENCE = 2, 20_000, 60
IDS, NOISY_IDS = np.arange(200) * 977, np.arange(1000)
BALLAST = 100_000  # Rows, so that catching up takes long enough to be interrupted.


def wait_until_whole(addresses, key=None):
    deadline = time.monotonic() + PATIENCE
    while True:
        shards = pserver.status(addresses, key=key)
        if all(shard["copies"] == 2 and not shard["catching_up"] for shard in shards):
            return
        assert time.monotonic() < deadline, [(s["copies"], s["problem"]) for s in shards]
        time.sleep(0.02)


def copies_of(addresses, wanted):
    """For each table, what a pull gives from the first copies, and from the second."""
    with pserver.connect(addresses, None) as reader:
        tables = {reader.table(name): ids for name, ids in wanted.items()}
        connection, found = reader._membership.connection, []
        holders = connection.progress.view.holders
        for copy in (0, 1):
            parts = [
                [p for p, h in enumerate(holders) if h[copy] == s] for s in range(len(holders))
            ]
            pulls = reader._prepare(None, tables).pulls
            connection.call(requests_for({}, (), pulls, [Share(each, each) for each in parts]))
            found.append([pull.result for pull in pulls])
        return list(zip(*found, strict=True))


def train(addresses, rank, transport, done, steps, longest):
    shared = transport == "shared-memory"
    with pserver.connect(addresses, rank, replicas=2, shared_memory=shared) as client:
        gradient, random = np.zeros((ROWS, TRAINERS), np.float32), np.random.default_rng(rank)
        dense = client.dense("dense", gradient, lr=1)
        sparse = client.sparse("sparse", TRAINERS, lr=1, init_scale=0)
        noisy = client.dense("noisy", np.zeros(5000), "adam")
        capped = client.sparse("capped", 2, "adam", max_rows=300)
        client.sparse("ballast", 32).pull(np.arange(BALLAST))
        gradient[:, rank] = 1
        while not done.value:
            push = {dense: gradient, sparse: (IDS, gradient[: len(IDS)])}
            push[noisy] = random.normal(size=5000)
            push[capped] = random.choice(NOISY_IDS, 20), random.normal(size=(20, 2))
            start = time.monotonic()
            pulled = client.exchange(push, {dense: None, sparse: IDS})
            longest[rank] = max(longest[rank], time.monotonic() - start)
            steps[rank] += 1
            assert client.step == steps[rank]
            for weights in pulled.values():
                assert (weights[:, rank] == -steps[rank]).all(), (steps[rank], weights)


def run(mode, count, transport, failures, chance):
    context, seen = multiprocessing.get_context("spawn"), collections.defaultdict(list)
    done, steps, longest = context.RawValue("b"), *(context.RawArray(t, TRAINERS) for t in "qd")
    with contextlib.ExitStack() as cleanup:
        settings = {"num_gradient_servers": TRAINERS, "mode": mode, "reduce": "sum"}
        servers = [cleanup.enter_context(pserver.start(**settings)) for _ in range(count)]
        addresses = [server.addresses[0] for server in servers]
        trainers = [
            context.Process(target=train, args=(addresses, rank, transport, done, steps, longest))
            for rank in range(TRAINERS)
        ]
        for trainer in trainers:
            trainer.start()
            cleanup.callback(trainer.kill)

        def let_them_train():
            goals, deadline = [step + 3 for step in steps], time.monotonic() + PATIENCE
            while any(step < goal for step, goal in zip(steps, goals, strict=True)):
                assert all(trainer.is_alive() for trainer in trainers), "a trainer failed"
                assert time.monotonic() < deadline, f"no progress after {dict(seen)}"
                time.sleep(0.002)

        def fail(server, how, when):
            longest[:] = [0] * TRAINERS
            server.kill() if how == "kill" else os.kill(server.pid, signal.SIGSTOP)
            let_them_train()
            server.restart() if how == "kill" else os.kill(server.pid, signal.SIGCONT)
            seen[how + when].append(max(longest))

        let_them_train()
        caught_up = 0
        while sum(map(len, seen.values())) < failures:
            server = chance.choice(servers)
            time.sleep(chance.uniform(0, 0.05))
            fail(server, chance.choice(["kill", "kill", "cut"]), "")
            time.sleep(chance.uniform(0, 0.25))
            if chance.random() < 0.7 and server.status()[0]["catching_up"]:
                fail(server, chance.choice(["kill", "kill", "cut"]), " in a catch-up")
            longest[:] = [0] * TRAINERS
            wait_until_whole(addresses)
            let_them_train()
            caught_up = max(caught_up, *longest)
        done.value = True
        for trainer in trainers:
            trainer.join(PATIENCE)
            assert trainer.exitcode == 0
        wanted = {"dense": None, "sparse": IDS, "noisy": None, "capped": NOISY_IDS}
        copies = copies_of(addresses, wanted)
        assert all(np.array_equal(*pair) for pair in copies), "the copies differ"
        assert all((first == -np.array(steps)).all() for first, _ in copies[:2])
    told = "; ".join(
        f"{len(times)} x {how}, {max(times):.2f} s" for how, times in sorted(seen.items())
    )
    print(
        f"{mode}, {count} servers, {transport}: reached steps {steps[:]}. Failures and the longest "
        f"step: {told}; while catching up, {caught_up:.2f} s",
        flush=True,
    )

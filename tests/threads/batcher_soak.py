"""Sends a batcher many requests, with errors, cancellations, reloads and training among them.

Each must get its own answer or its own error, from one version of the weights, and resident memory
must stay flat. Run it as `batcher_soak.py REQUESTS`.
"""

import asyncio
import itertools
import random
import resource
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import plait
from plait import nn

TASKS, THREADS = 96, 2


class Model(nn.Module):
    """Every weight has the same value, which names the version."""

    def __init__(self, version):
        self.table, self.scale = nn.Embedding(4, 8), plait.Parameter(np.full(8, float(version)))
        self.table.weight = plait.Parameter(np.full((4, 8), float(version)))

    def __call__(self, request):
        number, kind, steps = request
        total, versions = plait.tensor(float(number % 1000)), set()
        for step in range(steps):
            total = total + 1
            versions.update(plait.concat([self.table(step % 4), self.scale]).tolist())
        if kind == "raises":
            raise KeyError(number)
        if kind == "bad index":
            self.table(plait.tensor(number) + 4).tolist()
        return number, total.item(), len(versions)


def make_request(number):
    draw = random.Random(number)
    kind = draw.choices(["plain", "raises", "bad index", "cancelled", "late"], [92, 2, 2, 2, 2])[0]
    return number, kind, 40 if draw.random() < 0.01 else draw.randint(1, 2)


def check(request, outcome):
    """Gives the kind of outcome, which must be the request's own."""
    number, kind, steps = request
    if kind == "raises":
        assert isinstance(outcome, KeyError) and outcome.args == (number,), (request, outcome)
    elif kind == "bad index":
        assert isinstance(outcome, IndexError) and str(number + 4) in str(outcome), outcome
    elif kind == "plain" or not isinstance(outcome, TimeoutError | asyncio.CancelledError):
        assert outcome == (number, number % 1000 + steps, 1), (request, outcome)
        return "answered"
    return kind


async def ask(batcher, request):
    if request[1] != "cancelled":
        return await batcher.acall(request, timeout=0.001 if request[1] == "late" else None)
    task = asyncio.create_task(batcher.acall(request))
    await asyncio.sleep(0.001)
    task.cancel()
    return await task


def change_weights(model, stop):
    optimizer, changes = plait.optim.SGD(model.parameters(), lr=1), 0
    with tempfile.TemporaryDirectory() as folder:
        plait.save(Model(7), path := Path(folder, "model.safetensors"))
        while not stop.wait(0.01):
            if (changes := changes + 1) % 2:
                plait.load(model, path)
                continue
            with plait.Graph():
                optimizer.step(plait.grad(model.table([0, 1, 2, 3]).sum() + model.scale.sum()))
    return changes


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def soak(count, measure=resident_megabytes):
    """Gives the count of each outcome, and the memory after each tenth of the requests."""
    model, stop, numbers, memory = Model(0), threading.Event(), itertools.count(1), []

    def requests():
        while (number := next(numbers)) <= count:
            if number % (count // 10) == 0:
                memory.append(measure())
            yield make_request(number)

    def thread_client():
        outcomes = Counter()
        for request in requests():
            try:
                outcome = batcher(request, timeout=0.001 if request[1] == "late" else None)
            except Exception as error:
                outcome = error
            outcomes[check(request, outcome)] += 1
        return outcomes

    async def task_client():
        outcomes = Counter()
        for request in requests():
            try:
                outcome = await ask(batcher, request)
            except (Exception, asyncio.CancelledError) as error:
                outcome = error
            outcomes[check(request, outcome)] += 1
        return outcomes

    async def task_clients():
        return await asyncio.gather(*(task_client() for _ in range(TASKS)))

    with plait.Batcher(model, threads=2) as batcher, ThreadPoolExecutor(THREADS + 1) as executor:
        changer = executor.submit(change_weights, model, stop)
        try:
            threads = [executor.submit(thread_client) for _ in range(THREADS)]
            counts = asyncio.run(task_clients()) + [thread.result() for thread in threads]
        finally:
            stop.set()
    outcomes, stats = sum(counts, Counter()), batcher.stats()
    assert outcomes.total() == count and (stats.queued, stats.running) == (0, 0)
    outcomes["changes of weights"] = changer.result()
    return outcomes, memory


if __name__ == "__main__":
    plait.set_num_threads(1)
    outcomes, memory = soak(int(sys.argv[1]))
    print(dict(outcomes))
    print("Resident MB after each tenth:", *(f"{megabytes:.1f}" for megabytes in memory))
    sys.exit("memory grew" if max(memory) > memory[1] + 5 else None)

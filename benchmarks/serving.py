"""`plait.Batcher` against `plait.map`, `plait.map` against a loop, and the example server.

The sides of each comparison take turns. All but the last table use the process's CPU time, which
counts every thread. The last uses the clock, so run it on two idle cores.
"""

import argparse
import asyncio
import contextlib
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from threads import ROOT, Tagger, example

import plait
from plait import nn


def take_turns(rounds, *sides):
    """Each side's seconds in each round, after one round to warm up."""
    seconds = np.zeros((rounds + 1, len(sides)))
    for turn, side in np.ndindex(seconds.shape):
        start = time.process_time()
        sides[side]()
        seconds[turn, side] = time.process_time() - start
    return seconds[1:].T


def compare(rounds, name, count, first, second):
    before, after = count / take_turns(rounds, first, second)
    medians = f"{np.median(before):,.0f} | {np.median(after):,.0f}"
    print(f"| {name} | {medians} | {np.median(after / before):.2f} |", flush=True)


def loop(function, examples):
    results = []
    for each in examples:
        with plait.Graph(train=False, grad=False):
            results.append(function(each))
    return results


async def from_clients(batcher, examples, clients):
    answers, pending = [None] * len(examples), enumerate(examples)

    async def client():
        for number, each in pending:
            answers[number] = await batcher.acall(each)

    await asyncio.gather(*(client() for _ in range(clients)))
    return answers


def tagger(sentences, rounds):
    words = {}
    examples = [[words.setdefault(w.form, len(words)) for w in each] for each in sentences[:1024]]
    model = Tagger(len(words), 17, 128)

    def tag(sentence):
        return model(sentence).argmax(-1).tolist()

    with plait.Batcher(tag) as batcher, asyncio.Runner() as runner:

        def served(examples, clients):
            return runner.run(from_clients(batcher, examples, clients))

        assert served(examples, 64) == plait.map(tag, examples)
        offline, online = partial(plait.map, tag, examples), partial(served, examples, 64)
        compare(rounds, "Tagging sentences: `map`, 64 clients", len(examples), offline, online)
        few = examples[:128]
        alone, lone_client = take_turns(rounds, partial(loop, tag, few), partial(served, few, 1))
    added = 1e3 * np.median(lone_client - alone) / len(few)
    return f"With one client, the batcher adds {added:.3f} ms to a request."


def uneven_episodes(rounds):
    cell, head, x = nn.LSTMCell(256, 256), nn.Linear(256, 16), plait.ones(256)

    def episode(steps):
        state = None
        for _ in range(steps):
            state = cell(x, state)
            head(state[0]).argmax().item()

    # Both take 10 steps an episode on average.
    equal, uneven = [10] * 1024, [165 if n % 32 == 0 else 5 for n in range(1024)]
    name = "Steps through `map`: equal episodes, one in 32 far longer"
    compare(rounds, name, sum(equal), *(partial(plait.map, episode, e) for e in (equal, uneven)))


def parsing(sentences, rounds):
    model, held_out = example.train(sentences[512:768], epochs=1), sentences[:512]
    sides = partial(loop, model.parse, held_out), partial(plait.map, model.parse, held_out)
    compare(rounds, "Parsing sentences: a loop, `map`", len(held_out), *sides)


def large_values(rounds):
    layers = [nn.Linear(32, 32) for _ in range(8)]
    grids = np.random.default_rng(0).normal(size=(256, 400, 32)).astype(np.float32)

    def value(grid):
        h = plait.tensor(grid)
        for layer in layers:
            h = h + plait.relu(layer(h))
        return h.mean().item()

    sides = partial(loop, value, grids), partial(plait.map, value, grids)
    compare(rounds, "Grids of 400 cells, which outgrow the cache: a loop, `map`", 256, *sides)


def streams(rounds, count=32, tokens=100):
    """Each turn records 400 small nodes, so nearly all its time is spent around the kernels."""
    layers = [nn.Linear(16, 16) for _ in range(100)]

    def step(state):
        for layer in layers:
            state = plait.softmax(plait.tanh(layer(state)) + state)
        return state

    def decode(_):
        state = plait.ones(16)
        for _ in range(tokens):
            state = step(state)
            yield state.argmax().item()

    def by_hand():
        with plait.Graph(grad=False):
            states = [plait.ones(16) for _ in range(count)]
            for _ in range(tokens):
                states = list(map(step, states))
                for best in [state.argmax() for state in states]:
                    best.item()

    async def read(number):
        return [piece async for piece in batcher.astream(number)]

    async def tasks():
        await asyncio.gather(*map(read, range(count)))

    with plait.Batcher(decode) as batcher, ThreadPoolExecutor(count) as readers:
        sides = {
            "`map`": lambda: plait.map(lambda n: list(decode(n)), range(count)),
            "`astream`": lambda: asyncio.run(tasks()),
            "`stream`": lambda: list(readers.map(list, map(batcher.stream, range(count)))),
        }
        for name, side in sides.items():
            label = f"Turns of {count} streams: batched by hand, {name}"
            compare(rounds, label, count * tokens, by_hand, side)


@contextlib.contextmanager
def example_server(*arguments):
    command = [sys.executable, ROOT / "examples/serve.py", "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield int(server.stdout.readline().rpartition(":")[2])
        finally:
            server.terminate()


async def load(port, clients, prefixes, seconds):
    """The rate, and each request's latency. A client keeps one connection, and never pauses."""
    latencies, start = [], time.perf_counter()

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.perf_counter()) < start + seconds:
            writer.write(f"GET /{random.choice(prefixes)} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            latencies.append(time.perf_counter() - sent)
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return len(latencies) / (time.perf_counter() - start), latencies


def over_http(rounds):
    from speller import Speller, library_names

    model, names = Speller(), library_names()
    model.learn(names, 100)
    prefixes = [name[:2] for name in names]
    print("| Clients | Server | Requests a second | Median, ms | 99th percentile, ms |")
    print("|---:|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        plait.save(model, weights := Path(folder, "speller.safetensors"))
        ports = {
            name: servers.enter_context(example_server("--weights", weights, *flags))
            for name, flags in [("a call for each request", ["--unbatched"]), ("batched", [])]
        }
        for clients in (1, 16, 64):
            turns = [
                [asyncio.run(load(port, clients, prefixes, 0.4)) for port in ports.values()]
                for _ in range(rounds + 1)
            ]
            for name, runs in zip(ports, zip(*turns[1:], strict=True), strict=True):
                rates, latencies = zip(*runs, strict=True)
                median, p99 = 1e3 * np.percentile(np.concatenate(latencies), [50, 99])
                rate = statistics.median(rates)
                print(f"| {clients} | {name} | {rate:,.0f} | {median:.2f} | {p99:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("treebank", type=Path, help="a CoNLL-U file of 1,024 sentences or more")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=["batching", "streams", "http"])
    args = parser.parse_args()
    sentences = example.read_or_exit(args.treebank)
    if len(sentences) < 1024:
        parser.error(f"expected at least 1024 sentences, got {len(sentences)}")
    random.seed(0)
    random.shuffle(sentences)
    plait.seed(0)
    plait.set_num_threads(1)

    if args.only != "http":
        print("| For each second of CPU time | First | Second | Ratio |\n|---|---:|---:|---:|")
    if args.only in (None, "streams"):
        streams(args.rounds)
    if args.only in (None, "batching"):
        lone_client = tagger(sentences, args.rounds)
        uneven_episodes(args.rounds)
        parsing(sentences, args.rounds)
        large_values(args.rounds)
        print(f"\n{lone_client}\n")
    if args.only in (None, "http"):
        over_http(args.rounds)


if __name__ == "__main__":
    main()

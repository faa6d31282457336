"""Two threads against one, and the memory that threads add.

Run it on two idle cores, once on each kind of Python.
"""

import argparse
import itertools
import multiprocessing
import random
import resource
import statistics
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import plait
from plait import nn

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "examples"))
import parser as example  # noqa: E402

ROUNDS = 25


class Tagger(nn.Module):
    def __init__(self, words, tags, width):
        self.embed = nn.Embedding(words, 128)
        self.lstm = nn.LSTM(128, width, bidirectional=True)
        self.head = nn.Linear(2 * width, tags)

    def __call__(self, words):
        states, _ = self.lstm(self.embed(words))
        return self.head(plait.stack(states))

    def tag(self, batch):
        with plait.Graph(train=False, grad=False):
            guesses = [self(words).argmax(-1) for words, _ in batch]
            return [guess.tolist() for guess in guesses]

    def learn(self, batch, optimizer):
        with plait.Graph():
            losses = [plait.cross_entropy(self(words), tags).sum() for words, tags in batch]
            optimizer.step(plait.grad(plait.add_n(losses)))


def compare(name, slow, fast):
    """Prints a row. Each function gives a rate; they take turns, so both meet the same noise."""
    fast()
    rates = [(slow(), fast()) for _ in range(ROUNDS)]
    before, after = map(statistics.median, zip(*rates, strict=True))
    ratio = statistics.median(new / old for old, new in rates)
    print(f"| {name} | {before:,.0f} | {after:,.0f} | {ratio:.2f} |", flush=True)


def rate_on(threads, work, batches, seconds=0.25):
    """Examples a second, from threads that each work through batches for about that long."""

    def run(thread):
        count, start = 0, time.perf_counter()
        for batch in itertools.cycle(batches[thread::threads]):
            work(batch)
            count += len(batch)
            if (elapsed := time.perf_counter() - start) > seconds:
                return count / elapsed

    with ThreadPoolExecutor(threads) as executor:
        return sum(executor.map(run, range(threads)))


def two_threads(sentences, width):
    words, tags = {}, {}
    numbered = [
        (
            [words.setdefault(word.form, len(words)) for word in sentence],
            [tags.setdefault(word.tag, len(tags)) for word in sentence],
        )
        for sentence in sentences
    ]
    batches = [numbered[start : start + 32] for start in range(0, len(numbered) - 31, 32)]
    model = Tagger(len(words), len(tags), width)
    whole, hogwild = (plait.optim.Adam(model.parameters(), hogwild=flag) for flag in (False, True))
    for name, work in [
        ("Tagging", model.tag),
        ("Asynchronous training", lambda batch: model.learn(batch, whole)),
        ("Hogwild training", lambda batch: model.learn(batch, hogwild)),
    ]:
        compare(
            f"{name}, width {width}: one thread, two threads",
            partial(rate_on, 1, work, batches),
            partial(rate_on, 2, work, batches),
        )


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def memory_of_threads(count=8):
    plait.set_num_threads(1)
    layers = [nn.Linear(2000, 2000) for _ in range(25)]
    size = sum(4 * weights.size for layer in layers for weights in layer.parameters()) / 1e6
    inputs, most = np.ones((32, 2000), np.float32), []

    def serve(together):
        for _ in range(3):
            with plait.Graph(train=False, grad=False):
                outputs = list(plait.tensor(inputs))
                for layer in layers:
                    outputs = [plait.tanh(layer(x)) for x in outputs]
                together.wait()
                outputs[0].numpy()
                together.wait()
                most.append(resident_megabytes())

    serve(threading.Barrier(1))
    alone = max(most)
    with ThreadPoolExecutor(count) as executor:
        list(executor.map(serve, [threading.Barrier(count)] * count))
    added = max(most) - alone
    return (
        f"Serving a model of {size:.0f} MB takes {alone:.0f} MB on one thread. "
        f"{count} threads add {added:.1f} MB, or {added / size:.1%} of the model."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "treebank", type=Path, help="a CoNLL-U file, such as UD English EWT's development set"
    )
    parser.add_argument("--widths", type=int, nargs="*", default=[128, 256])
    args = parser.parse_args()
    sentences = example.read_or_exit(args.treebank)
    if len(sentences) < 1000:
        parser.error(f"expected at least 1000 sentences, got {len(sentences)}")
    random.seed(0)
    random.shuffle(sentences)

    plait.set_num_threads(1)
    gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    print(f"Python {sys.version.split()[0]}, {'with' if gil else 'without'} the GIL\n")
    print("| Sentences a second | First | Second | Ratio |\n|---|---:|---:|---:|")
    for width in args.widths:
        two_threads(sentences, width)
    print()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        print(fresh.submit(memory_of_threads).result())


if __name__ == "__main__":
    main()

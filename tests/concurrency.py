"""What the tests of threads and of memory share: a small model, threads and child processes."""

import os
import random
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import plait
from plait import nn

PATIENCE = 120  # Seconds. Only a test that is failing waits this long.

SANITIZED = "san.so" in os.environ.get("LD_PRELOAD", "")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
unsanitized = pytest.mark.skipif(SANITIZED, reason="a sanitizer has memory and threads of its own")


class Tagger(nn.Module):
    """Wide enough that a batch of a few sentences is evaluated without the GIL."""

    def __init__(self, width=48, seed=0):
        plait.seed(seed)
        self.embed = nn.Embedding(50, width)
        self.lstm = nn.LSTM(width, width)
        self.head = nn.Linear(width, 5)

    def __call__(self, words):
        states, _ = self.lstm([self.embed(word) for word in words])
        return self.head(states[-1])

    def loss(self, batch):
        return plait.add_n([plait.cross_entropy(self(words), words[-1] % 5) for words in batch])

    def scores(self, batch):
        with plait.Graph(train=False, grad=False):
            return plait.stack([self(words) for words in batch]).numpy()


def sentences(count, seed=0, longest=6):
    draw = random.Random(seed)
    return [[draw.randrange(50) for _ in range(draw.randint(2, longest))] for _ in range(count)]


def batches_of(size, examples):
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def same_weights(one, other):
    return one.keys() == other.keys() and all(np.array_equal(one[k], other[k]) for k in one)


def in_threads(count, work):
    """`work(number)` on `count` threads that start together. Gives their results, or raises."""
    start = threading.Barrier(count)

    def run(number):
        start.wait(PATIENCE)
        return work(number)

    with ThreadPoolExecutor(count) as executor:
        return list(executor.map(run, range(count)))


def start_script(source):
    """A real Python process, which can import this module."""
    folder = str(Path(__file__).parent)
    code = f"import sys; sys.path.insert(0, {folder!r})\n{textwrap.dedent(source)}"
    return subprocess.Popen(
        [
            sys.executable,
            "-u",
            "-X",
            "faulthandler",
            "-W",
            "ignore::DeprecationWarning",
            "-c",
            code,
        ],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """The output of a process that must end well, and quietly."""
    try:
        output, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, ""), errors
    return output


def run_script(source):
    return finish(start_script(source))

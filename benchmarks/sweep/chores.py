"""What else users wait for, each beside the library that they would otherwise use.

    python benchmarks/sweep/chores.py

It needs the `torch` and `sweep` groups of pyproject.toml. The times are the processor's, so they
leave out waiting for the disk.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import conllu
import numpy as np
import safetensors.torch
import torch
from gensim.models import KeyedVectors
from run import least_times

import plait

random = np.random.default_rng(0)


def import_time(statement):
    def once():
        child = subprocess.Popen([sys.executable, "-c", statement])
        usage = os.wait4(child.pid, 0)[2]
        return usage.ru_utime + usage.ru_stime

    return min(once() for _ in range(2))


def conversions(width):
    array = random.standard_normal((width, width), np.float32)
    ours, theirs, shape = plait.tensor(array), torch.tensor(array), f"{width} by {width}"
    yield (
        f"From NumPy, {shape}",
        "torch.tensor",
        lambda: plait.tensor(array),
        lambda: torch.tensor(array),
    )
    yield f"To NumPy, {shape}", "PyTorch, as a copy", ours.numpy, lambda: theirs.numpy().copy()
    yield f"To lists, {shape}", "PyTorch", ours.tolist, theirs.tolist
    yield f"From PyTorch, {shape}", "clone", lambda: plait.torch.from_torch(theirs), theirs.clone
    layers = plait.torch.wrap(plait.nn.Linear(width, width)), torch.nn.Linear(width, width)
    steps = [lambda layer=layer: layer(theirs).sum().backward() for layer in layers]
    yield f"A wrapped Linear, {shape}", "torch.nn.Linear", *steps


def checkpoints(folder, count, width):
    class Model(plait.nn.Module):
        def __init__(self):
            self.layers = [plait.nn.Linear(width, width) for _ in range(count)]

    ours, path, other = Model(), folder / "ours", folder / "theirs"
    theirs = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(count))
    size = f"{count} layers of width {width}"
    yield (
        f"Saving {size}",
        "safetensors",
        lambda: plait.save(ours, path),
        lambda: safetensors.torch.save_file(theirs.state_dict(), other),
    )
    yield (
        f"Loading {size}",
        "safetensors",
        lambda: plait.load(ours, path),
        lambda: theirs.load_state_dict(safetensors.torch.load_file(other)),
    )


def readers(folder):
    vectors = KeyedVectors(100)
    vectors.add_vectors([f"word{k}" for k in range(5000)], random.standard_normal((5000, 100)))
    for name, binary in ("vectors.vec", False), ("vectors.bin", True):
        vectors.save_word2vec_format(path := str(folder / name), binary=binary)
        yield (
            f"Reading {name}",
            "gensim",
            lambda p=path: plait.io.read_vectors(p),
            lambda p=path, b=binary: KeyedVectors.load_word2vec_format(p, binary=b),
        )
    words = [f"{k}\tword\tword\tNOUN\tNN\tNumber=Sing\t{k - 1}\tdep\t_\t_\n" for k in range(1, 21)]
    treebank = folder / "treebank.conllu"
    treebank.write_text(f"# text = words\n{''.join(words)}\n" * 500)
    yield (
        "Reading CoNLL-U",
        "conllu",
        lambda: list(plait.io.read_conllu(treebank)),
        lambda: conllu.parse(treebank.read_text()),
    )


def print_row(name, peer, ours, theirs):
    print(f"| {name} | {peer} | {1e3 * theirs:.4g} | {1e3 * ours:.4g} | {theirs / ours:.2f} |")


def main():
    plait.set_num_threads(1)
    torch.set_num_threads(1)
    print("| Chore | Peer | Peer, ms | plait, ms | x peer |\n|---|---|---|---|---|")
    print_row(
        "Importing", "PyTorch", *map(import_time, ["import plait.nn, plait.optim", "import torch"])
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        groups = [conversions(16), conversions(500), readers(folder)]
        groups += [checkpoints(folder, 200, 16), checkpoints(folder, 8, 1000)]
        for group in groups:
            for chore, peer, *sides in group:
                print_row(chore, peer, *least_times(*sides))


if __name__ == "__main__":
    main()

"""A small character model of the names in Python's library, for serve.py and ensemble.py."""

import importlib
import random
import string

import plait
from plait import nn

ALPHABET = "$_" + string.ascii_lowercase  # "$" stands before a name, and after it.
State = tuple[plait.Tensor, plait.Tensor]


def library_names() -> list[str]:
    modules = ["builtins", "os", "math", "itertools", "operator", "socket", "sys", "time"]
    names = {name.lower() for module in modules for name in dir(importlib.import_module(module))}
    usable = sorted(name for name in names if set(name) <= set(ALPHABET[1:]))
    return random.Random(0).sample(usable, len(usable))


class Speller(nn.Module):
    def __init__(self, width: int = 96) -> None:
        self.embed = nn.Embedding(len(ALPHABET), width)
        self.cell = nn.LSTMCell(width, width)
        self.head = nn.Linear(width, len(ALPHABET))

    def step(self, letter: str, state: State | None) -> tuple[plait.Tensor, State]:
        """The scores of the letter after this one, and the next state."""
        state = self.cell(self.embed(ALPHABET.index(letter)), state)
        return self.head(state[0]), state

    def loss(self, name: str) -> plait.Tensor:
        state, losses = None, []
        for letter, following in zip("$" + name, name + "$", strict=True):
            scores, state = self.step(letter, state)
            losses.append(plait.cross_entropy(scores, ALPHABET.index(following)))
        return plait.add_n(losses)

    def learn(self, names: list[str], steps: int) -> None:
        optimizer = plait.optim.Adam(self.parameters(), lr=0.01)
        for _ in range(steps):
            with plait.Graph():
                batch = random.choices(names, k=32)
                optimizer.step(plait.grad(plait.add_n([self.loss(name) for name in batch])))

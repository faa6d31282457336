"""A Tree-LSTM that guesses the first word of a function's name from its body."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import plait
from plait import nn
from plait.recipes._python_trees import Example, Tree

_BATCH = 16


class Namer(nn.Module):
    def __init__(self, examples: list[Example], width: int = 96) -> None:
        counts = Counter(
            token
            for tree, _ in examples
            for node in _nodes(tree)
            for token in (node.kind, node.word)
        )
        common = [token for token, count in counts.items() if count >= 5]
        self.numbers = {token: number for number, token in enumerate(common, start=1)}
        self.labels = sorted({label for _, label in examples})
        self.embed = nn.Embedding(len(common) + 1, width)
        self.cell = nn.TreeLSTM(width, width)
        self.head = nn.Linear(width, len(self.labels))

    def encode(self, node: Tree, states: list[plait.Tensor]) -> tuple[plait.Tensor, plait.Tensor]:
        """Plain recursion over one tree. Nothing here knows of batches."""
        x = self.embed(self.numbers.get(node.kind, 0)) + self.embed(self.numbers.get(node.word, 0))
        children = [self.encode(child, states) for child in node.children]
        h, c = self.cell(plait.dropout(x, 0.2), children)
        states.append(h)
        return h, c

    def __call__(self, tree: Tree) -> plait.Tensor:
        states: list[plait.Tensor] = []
        self.encode(tree, states)
        return self.head(plait.dropout(plait.stack(states).max(axis=0), 0.3))


class Step(NamedTuple):
    trees: int
    loss: float
    nodes: int
    kernel_calls: int


def train(model: Namer, examples: list[Example], epochs: int, seed: int) -> Iterator[Step]:
    optimizer = plait.optim.Adam(model.parameters(), lr=5e-3, clip=5)
    shuffler = random.Random(seed)
    for epoch in range(epochs):
        optimizer.lr = 5e-3 * (1 - epoch / epochs)
        shuffled = shuffler.sample(examples, len(examples))
        for start in range(0, len(shuffled), _BATCH):
            batch = shuffled[start : start + _BATCH]
            with plait.Graph() as graph:
                losses = [plait.cross_entropy(model(t), model.labels.index(y)) for t, y in batch]
                loss = plait.add_n(losses) / len(batch)
                optimizer.step(plait.grad(loss))
            yield Step(len(batch), loss.item(), *graph.stats())


def accuracy(model: Namer, examples: list[Example]) -> float:
    def is_right(example: Example) -> bool:
        return model.labels[model(example.tree).argmax()] == example.label

    return sum(plait.map(is_right, examples)) / len(examples)


def baseline(training: list[Example], held_out: list[Example]) -> tuple[str, float]:
    """The commonest label in training, and the accuracy of always guessing it."""
    [(commonest, _)] = Counter(label for _, label in training).most_common(1)
    return commonest, sum(label == commonest for _, label in held_out) / len(held_out)


def _nodes(tree: Tree) -> Iterator[Tree]:
    yield tree
    for child in tree.children:
        yield from _nodes(child)

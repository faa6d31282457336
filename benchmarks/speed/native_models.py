"""Two of the yardstick's models on plait's own API, with the same sizes and equations."""

from typing import Any

import corpora

import plait
from plait import Tensor, nn


class Tree(nn.Module):
    """Gate by gate, as the DyNet version is, although `nn.TreeLSTM` would be quicker."""

    def __init__(self, width: int = 128) -> None:
        self.examples, vocabulary = corpora.trees()
        self.words = nn.Embedding(vocabulary, width)
        self.leaf = [nn.Linear(width, width) for _ in range(3)]
        self.branch = [nn.Linear(2 * width, width) for _ in range(3)]
        self.forget = [nn.Linear(width, width) for _ in range(2)]
        self.output = nn.Linear(width, 5, bias=False)

    def encode(self, node: tuple[Any, ...], losses: list[Tensor]) -> tuple[Tensor, Tensor]:
        if len(node) == 2:
            x, layers, children = self.words(node[1]), self.leaf, ()
        else:
            children = self.encode(node[1], losses), self.encode(node[2], losses)
            x, layers = plait.concat([children[0][0], children[1][0]]), self.branch
        admit, emit, fresh = [layer(x) for layer in layers]
        cell = plait.sigmoid(admit) * plait.tanh(fresh)
        for layer, (child, child_cell) in zip(self.forget, children):  # noqa: B905
            cell = cell + plait.sigmoid(layer(child)) * child_cell
        state = plait.sigmoid(emit) * plait.tanh(cell)
        losses.append(plait.cross_entropy(self.output(state), node[0]))
        return state, cell

    def __call__(self, tree: tuple[Any, ...]) -> Tensor:
        losses: list[Tensor] = []
        self.encode(tree, losses)
        return plait.add_n(losses)


class Tagger(nn.Module):
    def __init__(self) -> None:
        self.examples, vocabulary, _, tags = corpora.tagged()
        self.words = nn.Embedding(vocabulary, 128)
        self.lstm = nn.LSTM(128, 50, bidirectional=True)
        self.hidden, self.output = nn.Linear(100, 32, bias=False), nn.Linear(32, tags, bias=False)

    def __call__(self, sentence: list[tuple[int, Any, int]]) -> Tensor:
        states, _ = self.lstm([self.words(word) for word, _, _ in sentence])
        return plait.add_n(
            [
                plait.cross_entropy(self.output(plait.tanh(self.hidden(state))), token[2])
                for state, token in zip(states, sentence, strict=True)
            ]
        )


MODELS = {"tree": Tree, "tagger": Tagger}

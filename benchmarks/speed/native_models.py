"""Two of the race's models on plait's own API, with the same sizes and equations."""

from pathlib import Path

import corpora

import plait
from plait import Tensor, nn


class Tree(nn.Module):
    """Gate by gate, as the DyNet version is, although `nn.TreeLSTM` would be quicker."""

    def __init__(self, data: Path | None, width: int = 128) -> None:
        corpus = corpora.trees(data)
        self.examples, self.words = corpus.examples, nn.Embedding(corpus.words, width)
        self.leaf = [nn.Linear(width, width) for _ in range(3)]
        self.branch = [nn.Linear(2 * width, width) for _ in range(3)]
        self.forget = [nn.Linear(width, width) for _ in range(2)]
        self.output = nn.Linear(width, 5, bias=False)

    def encode(self, node: corpora.Tree, losses: list[Tensor]) -> tuple[Tensor, Tensor]:
        if len(node) == 2:
            x, layers, children = self.words(node[1]), self.leaf, ()
        else:
            children = self.encode(node[1], losses), self.encode(node[2], losses)
            x, layers = plait.concat([children[0][0], children[1][0]]), self.branch
        input_gate, output_gate, candidate = [layer(x) for layer in layers]
        cell = plait.sigmoid(input_gate) * plait.tanh(candidate)
        for layer, (child, child_cell) in zip(self.forget, children):  # noqa: B905
            cell = cell + plait.sigmoid(layer(child)) * child_cell
        state = plait.sigmoid(output_gate) * plait.tanh(cell)
        losses.append(plait.cross_entropy(self.output(state), node[0]))
        return state, cell

    def __call__(self, tree: corpora.Tree) -> Tensor:
        losses: list[Tensor] = []
        self.encode(tree, losses)
        return plait.add_n(losses)


class Tagger(nn.Module):
    def __init__(self, data: Path | None) -> None:
        corpus = corpora.tagged(data)
        self.examples, self.words = corpus.examples, nn.Embedding(corpus.words, 128)
        self.lstm = nn.LSTM(128, 50, bidirectional=True)
        self.hidden = nn.Linear(100, 32, bias=False)
        self.output = nn.Linear(32, corpus.tags, bias=False)

    def __call__(self, sentence: list[corpora.Token]) -> Tensor:
        states, _ = self.lstm([self.words(word) for word, _, _ in sentence])
        return plait.add_n(
            [
                plait.cross_entropy(self.output(plait.tanh(self.hidden(state))), token[2])
                for state, token in zip(states, sentence, strict=True)
            ]
        )


MODELS = {"tree": Tree, "tagger": Tagger}

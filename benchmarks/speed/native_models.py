"""Two of the race's models on plait's own API, with the same sizes and equations."""

import functools
from pathlib import Path

import corpora

import plait
from plait import Tensor, nn

State = tuple[Tensor, Tensor]


class Tree(nn.Module):
    """Gate by gate, as the DyNet version is, although `nn.TreeLSTM` would be quicker."""

    def __init__(self, data: Path | None, width: int = 128) -> None:
        corpus = corpora.trees(data)
        self.examples, self.words = corpus.examples, nn.Embedding(corpus.words, width)
        self.leaf = [nn.Linear(width, width) for _ in range(3)]
        self.branch = [nn.Linear(2 * width, width) for _ in range(3)]
        self.forget = [nn.Linear(width, width) for _ in range(2)]
        self.output = nn.Linear(width, 5, bias=False)

    def cell(self, x: Tensor | None, children: tuple[State, ...]) -> tuple[Tensor, Tensor, Tensor]:
        """A leaf has `x`, and a branch has children. Gives the state, the cell and the scores."""
        layers = self.branch if x is None else self.leaf
        x = plait.concat([children[0][0], children[1][0]]) if x is None else x
        input_gate, output_gate, candidate = [layer(x) for layer in layers]
        cell = plait.sigmoid(input_gate) * plait.tanh(candidate)
        for layer, (child, child_cell) in zip(self.forget, children):  # noqa: B905
            cell = cell + plait.sigmoid(layer(child)) * child_cell
        state = plait.sigmoid(output_gate) * plait.tanh(cell)
        return state, cell, self.output(state)

    def encode(self, node: corpora.Tree, losses: list[Tensor]) -> State:
        if len(node) == 2:
            state, cell, scores = self.cell(self.words(node[1]), ())
        else:
            children = self.encode(node[1], losses), self.encode(node[2], losses)
            state, cell, scores = self.cell(None, children)
        losses.append(plait.cross_entropy(scores, node[0]))
        return state, cell

    def __call__(self, tree: corpora.Tree) -> Tensor:
        losses: list[Tensor] = []
        self.encode(tree, losses)
        return plait.add_n(losses)


class CompiledTree(Tree):
    cell = plait.compile(Tree.cell)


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


MODELS = {
    "tree": Tree,
    "compiled_tree": CompiledTree,
    "small_tree": functools.partial(Tree, width=32),
    "compiled_small_tree": functools.partial(CompiledTree, width=32),
    "tagger": Tagger,
}

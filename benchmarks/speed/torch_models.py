"""The race's four models for PyTorch, batched by hand: fused LSTMs, and trees level by level.

Each builder gives the examples, the modules, and a function from a batch to its loss. With a
`device`, the function makes its inputs there, and the caller moves the modules.
"""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import corpora
import torch
from corpora import BOUNDARY
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import PackedSequence, pack_sequence

Model = tuple[list[Any], list[nn.Module], Callable[[list[Any]], Tensor]]
Device = torch.device | None


def _packed(sequences: list[list[Any]]) -> PackedSequence:
    return pack_sequence([torch.tensor(s) for s in sequences], enforce_sorted=False)


def _moved(packed: PackedSequence, device: Device) -> PackedSequence:
    return packed if device is None else packed.to(device)


def _run(lstm: nn.LSTM, layout: PackedSequence, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Every state, and the last ones, for inputs that are packed as `layout` is."""
    if len(layout.sorted_indices) == 1:  # Unpacked, one sequence takes oneDNN's faster path.
        states, (last, _) = lstm(inputs[:, None])
        return states[:, 0], last
    states, (last, _) = lstm(PackedSequence(inputs, *layout[1:]))
    return states.data, last


def _by_height(trees: list[corpora.Tree]) -> list[list[corpora.Tree]]:
    """The nodes of each height, with each child replaced by its (height, position)."""
    levels: list[list[corpora.Tree]] = [[]]

    def place(node: corpora.Tree) -> tuple[int, int]:
        height = 0
        if len(node) == 3:
            left, right = place(node[1]), place(node[2])
            height, node = 1 + max(left[0], right[0]), (node[0], left, right)
        if height == len(levels):
            levels.append([])
        levels[height].append(node)
        return height, len(levels[height]) - 1

    for root in trees:
        place(root)
    return levels


def tree(data: Path | None, width: int = 128, device: Device = None) -> Model:
    corpus, tensor = corpora.trees(data), functools.partial(torch.tensor, device=device)
    words = nn.Embedding(corpus.words, width, sparse=True)
    leaf, branch = nn.Linear(width, 3 * width), nn.Linear(2 * width, 3 * width)
    forget = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
    output = nn.Linear(width, 5, bias=False)

    def loss(batch: list[corpora.Tree]) -> Tensor:
        levels = _by_height(batch)
        # A row of `done` is a state and its cell.
        starts, done = [], torch.empty(0, 2 * width, device=device)
        for height, level in enumerate(levels):
            starts.append(len(done))
            if height == 0:
                gates, inherited = leaf(words(tensor([node[1] for node in level]))), 0
            else:
                rows = tensor([[starts[h] + i for h, i in node[1:]] for node in level])
                states, cells = done[rows].chunk(2, -1)
                gates = branch(states.flatten(1))
                inherited = sum(forget[i](states[:, i]).sigmoid() * cells[:, i] for i in range(2))
            input_gate, output_gate, candidate = gates.chunk(3, -1)
            cell = input_gate.sigmoid() * candidate.tanh() + inherited
            done = torch.cat([done, torch.cat([output_gate.sigmoid() * cell.tanh(), cell], -1)])
        labels = tensor([node[0] for level in levels for node in level])
        return cross_entropy(output(done[:, :width]), labels, reduction="sum")

    return corpus.examples, [words, leaf, branch, forget, output], loss


def tagger(data: Path | None, spell: bool = False, device: Device = None) -> Model:
    corpus, tensor = corpora.tagged(data), functools.partial(torch.tensor, device=device)
    words, lstm = nn.Embedding(corpus.words, 128, sparse=True), nn.LSTM(128, 50, bidirectional=True)
    head = nn.Sequential(
        nn.Linear(100, 32, bias=False), nn.Tanh(), nn.Linear(32, corpus.tags, bias=False)
    )
    characters = nn.Embedding(corpus.characters, 20, sparse=True)
    word_lstm = nn.LSTM(20, 64, bidirectional=True)

    def loss(batch: list[list[corpora.Token]]) -> Tensor:
        flat, positions = [token for sentence in batch for token in sentence], itertools.count()
        layout = _packed([[next(positions) for _ in sentence] for sentence in batch])
        ids, spellings, tags = zip(*(flat[i] for i in layout.data.tolist()), strict=True)
        inputs = words(tensor(ids))
        if spell and (rare := [i for i, spelling in enumerate(spellings) if spelling]):
            letters = _moved(_packed([spellings[i] for i in rare]), device)
            last = _run(word_lstm, letters, characters(letters.data))[1]
            inputs = inputs.index_copy(0, tensor(rare), torch.cat([last[0], last[1]], -1))
        scores = head(_run(lstm, _moved(layout, device), inputs)[0])
        return cross_entropy(scores, tensor(tags), reduction="sum")

    return corpus.examples, [words, lstm, head, *([characters, word_lstm] if spell else [])], loss


def char_tagger(data: Path | None, device: Device = None) -> Model:
    return tagger(data, spell=True, device=device)


def lm(data: Path | None, device: Device = None) -> Model:
    corpus = corpora.text(data)
    words = nn.Embedding(corpus.words, 128, sparse=True)
    lstm, output = nn.LSTM(128, 256), nn.Linear(256, corpus.words)

    def loss(batch: list[list[int]]) -> Tensor:
        pairs = _packed([list(itertools.pairwise([BOUNDARY, *ids, BOUNDARY])) for ids in batch])
        pairs = _moved(pairs, device)
        states = _run(lstm, pairs, words(pairs.data[:, 0]))[0]
        return cross_entropy(output(states), pairs.data[:, 1], reduction="sum")

    return corpus.examples, [words, lstm, output], loss


MODELS = {"tree": tree, "tagger": tagger, "char_tagger": char_tagger, "lm": lm}

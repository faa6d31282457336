"""Train a greedy dependency parser on CoNLL-U files, and parse through `plait.map`.

It is arc-standard, with a network in the manner of Chen and Manning (2014), and takes the files'
part-of-speech tags as given. Each move depends on the last, so `parse` reads a value at every step.
"""

import argparse
import random
import sys
from collections import Counter
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import plait
from plait import io, nn

SHIFT = 0  # The odd moves attach leftwards and the even ones rightwards, two for each label.
NOTHING, UNKNOWN = 0, 1  # Rows of the embedding table.
FEATURES = 24


class Word(NamedTuple):
    form: str
    tag: str
    head: int
    label: str


Sentence = list[Word]


def read_sentences(path: Path) -> list[Sentence]:
    sentences = [[as_word(word, path) for word in words] for words, _ in io.read_conllu(path)]
    if not sentences:
        raise ValueError(f"{path}: expected sentences, got none")
    return sentences


def as_word(word: io.Word, path: Path) -> Word:
    if not word.head.isdecimal():
        raise ValueError(f"{path}, line {word.line}: expected a head's number, got {word.head!r}")
    return Word(word.form.lower(), word.upos, int(word.head), word.deprel.partition(":")[0])


class State:
    """A parse under way. Position 0 is the root, and -1 stands for no word."""

    def __init__(self, words: list[int], tags: list[int]) -> None:
        self.words, self.tags = [NOTHING, *words, NOTHING], [NOTHING, *tags, NOTHING]
        self.stack, self.buffer = [-1, -1, 0], [-1, -1, -1, *range(len(words), 0, -1)]
        self.heads, self.leftmost, self.rightmost = ([-1] * len(self.words) for _ in range(3))
        self.moves = [NOTHING] * len(self.words)  # The move that attached each word.

    def allowed(self) -> tuple[bool, bool, bool]:
        """Whether it can shift, attach leftwards and attach rightwards."""
        more, depth = len(self.buffer) > 3, len(self.stack) - 3
        return more, depth > 1, depth > 1 or (depth == 1 and not more)

    def features(self, first_move_row: int) -> list[int]:
        top, second = self.stack[-1], self.stack[-2]
        left, right = self.leftmost, self.rightmost
        children = [left[top], right[top], left[second], right[second]]
        pick = itemgetter(*self.stack[-3:], *self.buffer[-3:], *children)
        moves = [first_move_row + self.moves[child] for child in children]
        return [*pick(self.words), *pick(self.tags), *moves]

    def apply(self, move: int) -> None:
        if move == SHIFT:
            self.stack.append(self.buffer.pop())
            return
        child = self.stack.pop(-2 if move % 2 else -1)
        head = self.stack[-1]
        self.heads[child], self.moves[child] = head, move
        (self.leftmost if move % 2 else self.rightmost)[head] = child


class Parser(nn.Module):
    def __init__(self, sentences: list[Sentence], width: int = 64, hidden: int = 512) -> None:
        words = [word for sentence in sentences for word in sentence]
        forms = [form for form, count in Counter(word.form for word in words).items() if count > 1]
        tags = sorted({f"\t{word.tag}" for word in words})  # No form has a tab in it.
        self.rows = {name: row for row, name in enumerate(forms + tags, start=2)}
        self.labels = sorted({word.label for word in words})
        self.first_move_row, moves = len(self.rows) + 2, 1 + 2 * len(self.labels)
        self.embed = nn.Embedding(self.first_move_row + moves, width)
        self.hidden, self.output = nn.Linear(FEATURES * width, hidden), nn.Linear(hidden, moves)
        kinds = [0] + [1, 2] * len(self.labels)
        self.masks = {
            allowed: plait.tensor(np.where(np.array(allowed)[kinds], 0, -np.inf))
            for allowed in np.ndindex(2, 2, 2)
        }

    def start(self, sentence: Sentence) -> State:
        words = [self.rows.get(word.form, UNKNOWN) for word in sentence]
        return State(words, [self.rows.get(f"\t{word.tag}", UNKNOWN) for word in sentence])

    def scores(self, features: list[int]) -> plait.Tensor:
        return self.output(plait.relu(self.hidden(self.embed(features).reshape(-1))))

    def parse(self, sentence: Sentence) -> list[tuple[int, str]]:
        """Each word's head and label."""
        state = self.start(sentence)
        for _ in range(2 * len(sentence)):
            scores = self.scores(state.features(self.first_move_row)) + self.masks[state.allowed()]
            state.apply(scores.argmax().item())
        labels = [self.labels[(move - 1) // 2] for move in state.moves[1:-1]]
        return list(zip(state.heads[1:-1], labels, strict=True))

    def lessons(self, sentence: Sentence) -> list[tuple[list[int], int]]:
        """The features and the right move at each step. There are none if arcs cross."""
        state, found = self.start(sentence), []
        missing = Counter(word.head for word in sentence)  # Children still to be attached.
        for _ in range(2 * len(sentence)):
            (shift, left, right), (second, top) = state.allowed(), state.stack[-2:]
            if left and sentence[second - 1].head == top:
                move = 1 + 2 * self.labels.index(sentence[second - 1].label)
                missing[top] -= 1
            elif right and sentence[top - 1].head == second and not missing[top]:
                move = 2 + 2 * self.labels.index(sentence[top - 1].label)
                missing[second] -= 1
            elif shift:
                move = SHIFT
            else:
                return []
            found.append((state.features(self.first_move_row), move))
            state.apply(move)
        return found


def train(sentences: list[Sentence], epochs: int) -> Parser:
    model = Parser(sentences)
    lessons = [lesson for sentence in sentences for lesson in model.lessons(sentence)]
    optimizer = plait.optim.Adam(model.parameters())
    for epoch in range(epochs):
        optimizer.lr = 2e-3 * (1 - epoch / epochs)
        random.shuffle(lessons)
        for start in range(0, len(lessons), 256):
            with plait.Graph():
                batch = lessons[start : start + 256]
                losses = [plait.cross_entropy(model.scores(seen), move) for seen, move in batch]
                optimizer.step(plait.grad(plait.add_n(losses)))
    return model


def read_or_exit(path: Path) -> list[Sentence]:
    try:
        return read_sentences(path)
    except (OSError, ValueError) as error:
        sys.exit(str(error))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    training, dev = read_or_exit(args.train), read_or_exit(args.dev)

    plait.seed(0)
    random.seed(0)
    model = train(training, args.epochs)
    parses = plait.map(model.parse, dev, threads=plait.get_num_threads())

    right = [
        (head == word.head, (head, label) == (word.head, word.label))
        for sentence, parse in zip(dev, parses, strict=True)
        for word, (head, label) in zip(sentence, parse, strict=True)
    ]
    heads, labels = np.mean(right, axis=0)
    print(f"{len(right):,} words: {heads:.1%} right heads, {labels:.1%} right heads and labels")


if __name__ == "__main__":
    main()

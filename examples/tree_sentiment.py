"""Train a Tree-LSTM on bracketed sentiment trees, such as the Stanford Sentiment Treebank's.

A tree looks like `(3 (2 It) (4 (2 is) (4 lovely)))`, with a label on every phrase.
"""

import argparse
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import plait
from plait import nn

MOST_DEPTH = 300  # `encode` recurses. The treebank's deepest tree has 30 levels.
MOST_LABELS = 1000


class Tree(NamedTuple):
    label: int
    words: list[str]
    children: list["Tree"]


def read_trees(path: Path) -> list[Tree]:
    """Every tree in the file. Brackets, not lines, say where one ends."""
    trees: list[Tree] = []
    open_trees: list[Tree] = []
    opened_at = 0
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), start=1):
        where = f"line {number}: expected"
        for token in re.finditer(r"\(\s*([^\s()]*)|\)|[^\s()]+", line):
            if token[0].startswith("("):
                if not re.fullmatch("[0-9]{1,9}", token[1]) or int(token[1]) >= MOST_LABELS:
                    raise ValueError(f"{where} a label below {MOST_LABELS}, got {token[1][:20]!r}")
                if len(open_trees) == MOST_DEPTH:
                    raise ValueError(f"{where} at most {MOST_DEPTH} levels of brackets")
                tree = Tree(int(token[1]), [], [])
                (open_trees[-1].children if open_trees else trees).append(tree)
                opened_at = opened_at if open_trees else number
                open_trees.append(tree)
            elif not open_trees:
                raise ValueError(f"{where} '(', got {token[0][:20]!r}")
            elif token[0] != ")":
                open_trees[-1].words.append(token[0].lower())
            elif bool((tree := open_trees.pop()).words) == bool(tree.children):
                raise ValueError(f"{where} either words or phrases inside a pair of brackets")
    if open_trees:
        raise ValueError(f"line {opened_at}: expected a ')' to close this tree")
    if not trees:
        raise ValueError("expected trees, got none")
    return trees


def phrases(tree: Tree) -> list[Tree]:
    return [tree, *(phrase for child in tree.children for phrase in phrases(child))]


class Sentiment(nn.Module):
    def __init__(self, trees: list[Tree], width: int = 128) -> None:
        every_phrase = [phrase for tree in trees for phrase in phrases(tree)]
        self.counts = Counter(" ".join(phrase.words) for phrase in every_phrase if phrase.words)
        self.numbers = {word: number for number, word in enumerate(self.counts, start=1)}
        self.embed = nn.Embedding(len(self.numbers) + 1, width)
        self.cell = nn.TreeLSTM(width, width, arity=2)
        self.head = nn.Linear(width, 1 + max(phrase.label for phrase in every_phrase))

    def encode(
        self, tree: Tree, losses: list[plait.Tensor] | None = None
    ) -> tuple[plait.Tensor, plait.Tensor]:
        """The state of one tree. In training, each phrase adds its loss to `losses`."""
        if tree.words:
            word = " ".join(tree.words)
            # Row 0 stands for unknown words, and learns from some of the rarest known ones.
            hidden = losses is not None and self.counts[word] == 1 and random.random() < 0.3
            state = self.cell(plait.dropout(self.embed(0 if hidden else self.numbers.get(word, 0))))
        else:
            state = self.encode(tree.children[0], losses)
            for child in tree.children[1:]:
                state = self.cell(None, [state, self.encode(child, losses)])
        if losses is not None:
            losses.append(plait.cross_entropy(self.head(plait.dropout(state[0], 0.3)), tree.label))
        return state

    def predict(self, tree: Tree) -> int:
        return self.head(self.encode(tree)[0]).argmax().item()


def train_epoch(model: Sentiment, optimizer: plait.optim.Optimizer, trees: list[Tree]) -> float:
    total, count = 0.0, 0
    random.shuffle(trees)
    for start in range(0, len(trees), 32):
        with plait.Graph():
            losses: list[plait.Tensor] = []
            for tree in trees[start : start + 32]:
                model.encode(tree, losses)
            loss = plait.add_n(losses)
            optimizer.step(plait.grad(loss))
        total, count = total + loss.item(), count + len(losses)
    return total / count


def read_or_exit(path: Path) -> list[Tree]:
    try:
        return read_trees(path)
    except UnicodeDecodeError as error:
        sys.exit(f"{path}: expected UTF-8 text: {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {getattr(error, 'strerror', error)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    training, dev = read_or_exit(args.train), read_or_exit(args.dev)

    plait.seed(args.seed)
    random.seed(args.seed)
    model = Sentiment(training)
    optimizer = plait.optim.Adam(model.parameters())
    for epoch in range(args.epochs):
        optimizer.lr = 4e-3 * (1 - epoch / args.epochs)
        start = time.perf_counter()
        loss = train_epoch(model, optimizer, training)
        rate = len(training) / (time.perf_counter() - start)
        guesses = plait.map(model.predict, dev)
        right = sum(guess == tree.label for guess, tree in zip(guesses, dev, strict=True))
        print(
            f"epoch {epoch + 1}: loss {loss:.4f}, dev root accuracy {right / len(dev):.1%}, "
            f"{rate:,.0f} trees a second"
        )


if __name__ == "__main__":
    main()

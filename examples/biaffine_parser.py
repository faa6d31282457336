"""Train a biaffine dependency parser (Dozat and Manning, 2017) on CoNLL-U files.

It takes the files' part-of-speech tags as given, scores every pair of words as dependent and head,
and finds the best tree. All of it is written for one sentence.
"""

import argparse
import random
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

import plait
from plait import io, nn

Sentence = list[io.Word]
MOST_WORDS = 500  # `best_heads` may recurse once for each.
UNKNOWN, ROOT = 0, 1  # Rows of every embedding table.


def read_sentences(path: Path) -> list[Sentence]:
    sentences = [words for words, _ in io.read_conllu(path)]
    if not sentences:
        raise ValueError(f"{path}: expected sentences, got none")
    for words in sentences:
        if len(words) > MOST_WORDS:
            raise ValueError(f"{path}, line {words[0].line}: expected at most {MOST_WORDS} words")
        for word in words:
            if not word.head.isdecimal() or int(word.head) > len(words):
                raise ValueError(f"{path}, line {word.line}: expected a head, got {word.head!r}")
    return sentences


def label_of(word: io.Word) -> str:
    return word.deprel.partition(":")[0]


def best_heads(scores: np.ndarray) -> np.ndarray:
    """The best tree by `scores[dependent, head]`, rooted at 0 (Chu and Liu; Edmonds)."""
    scores = np.where(np.eye(len(scores)), -np.inf, scores)
    heads = scores.argmax(axis=1)
    heads[0] = 0
    ends = heads
    for _ in range(len(heads).bit_length()):  # A long walk ends at the root, or inside a cycle.
        ends = ends[ends]
    if not ends.any():
        return heads
    cycle = [ends.max()]
    while heads[cycle[-1]] != cycle[0]:
        cycle.append(heads[cycle[-1]])

    # The cycle becomes one node, the last. An arc into it replaces one of its own arcs.
    rest = np.setdiff1d(np.arange(len(heads)), cycle)
    entering = scores[np.ix_(cycle, rest)] - scores[cycle, heads[cycle]][:, None]
    leaving = scores[np.ix_(rest, cycle)]
    merged = np.pad(scores[np.ix_(rest, rest)], (0, 1))
    merged[-1, :-1], merged[:-1, -1] = entering.max(axis=0), leaving.max(axis=1)
    *heads_of_rest, head_of_cycle = best_heads(merged)
    for at, head in enumerate(heads_of_rest):
        heads[rest[at]] = rest[head] if head < len(rest) else cycle[leaving[at].argmax()]
    heads[cycle[entering[:, head_of_cycle].argmax()]] = rest[head_of_cycle]
    return heads


def best_tree(scores: np.ndarray) -> list[int]:
    """Each word's head, from a row of scores for each word. Just one word hangs from the root."""
    square = np.pad(scores.astype(float), [(1, 0), (0, 0)])
    square[:, 0] -= 1 + len(scores) * np.ptp(scores)  # More than a second such arc could gain.
    return best_heads(square)[1:].tolist()


class Vocabulary:
    """Numbers the strings that were seen more than once."""

    def __init__(self, strings: list[str]) -> None:
        common = [string for string, count in Counter(strings).items() if count > 1]
        self.rows = {string: row for row, string in enumerate(common, start=ROOT + 1)}
        self.size = ROOT + 1 + len(common)

    def __call__(self, strings: list[str]) -> list[int]:
        return [ROOT, *(self.rows.get(string, UNKNOWN) for string in strings)]


class Parser(nn.Module):
    def __init__(self, sentences: list[Sentence], width: int = 128, dropout: float = 0.25) -> None:
        words = [word for sentence in sentences for word in sentence]
        self.forms = Vocabulary([word.form.lower() for word in words])
        self.tags = Vocabulary([f"{word.upos} {word.xpos}" for word in words])
        self.labels = sorted({label_of(word) for word in words})
        self.embed_form = nn.Embedding(self.forms.size, 64)
        self.embed_tag = nn.Embedding(self.tags.size, 32)
        self.encoder = nn.LSTM(96, width, layers=2, bidirectional=True, dropout=dropout)
        self.drop = nn.SequenceDropout(dropout)
        self.arc_dependent, self.arc_head = nn.Linear(2 * width, 128), nn.Linear(2 * width, 128)
        self.label_dependent, self.label_head = nn.Linear(2 * width, 32), nn.Linear(2 * width, 32)
        self.arc = nn.Linear(128, 128)
        self.label_pair = nn.Bilinear(32, 32, len(self.labels))
        self.label_each = nn.Linear(64, len(self.labels), bias=False)

    def encode(self, sentence: Sentence) -> plait.Tensor:
        """A row for the root, and then one for each word."""
        forms = self.embed_form(self.forms([word.form.lower() for word in sentence]))
        tags = self.embed_tag(self.tags([f"{word.upos} {word.xpos}" for word in sentence]))
        states, _ = self.encoder(self.drop(plait.concat([forms, tags], axis=1)))
        return self.drop(plait.stack(states))

    def arc_scores(self, states: plait.Tensor) -> plait.Tensor:
        dependents = plait.leaky_relu(self.arc_dependent(states[1:]))
        return self.arc(dependents) @ plait.leaky_relu(self.arc_head(states)).T

    def label_scores(self, states: plait.Tensor, heads: list[int]) -> plait.Tensor:
        below = plait.leaky_relu(self.label_dependent(states[1:]))
        above = plait.leaky_relu(self.label_head(states))[heads]
        return self.label_pair(below, above) + self.label_each(plait.concat([below, above], axis=1))

    def loss(self, sentence: Sentence) -> plait.Tensor:
        states, heads = self.encode(sentence), [int(word.head) for word in sentence]
        labels = [self.labels.index(label_of(word)) for word in sentence]
        arcs = plait.cross_entropy(self.arc_scores(states), heads)
        return (arcs + plait.cross_entropy(self.label_scores(states, heads), labels)).sum()

    def parse(self, sentence: Sentence) -> list[tuple[int, str]]:
        """Each word's head and label. It reads two values, and `plait.map` still batches it."""
        states = self.encode(sentence)
        heads = best_tree(self.arc_scores(states).numpy())
        labels = self.label_scores(states, heads).argmax(axis=1).tolist()
        return [(head, self.labels[label]) for head, label in zip(heads, labels, strict=True)]


def train_step(model: Parser, optimizer: plait.optim.Optimizer, batch: list[Sentence]) -> float:
    with plait.Graph():
        loss = plait.add_n([model.loss(sentence) for sentence in batch]) / len(batch)
        optimizer.step(plait.grad(loss))
    return loss.item()


def attachment_scores(model: Parser, sentences: list[Sentence]) -> np.ndarray:
    """The shares of all words with the right head (UAS), and with the right label too (LAS)."""
    right = [
        (head == int(word.head), head == int(word.head) and label == label_of(word))
        for sentence, parse in zip(sentences, plait.map(model.parse, sentences), strict=True)
        for word, (head, label) in zip(sentence, parse, strict=True)
    ]
    return np.mean(right, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        training, dev = read_sentences(args.train), read_sentences(args.dev)
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    plait.seed(args.seed)
    random.seed(args.seed)
    model = Parser(training)
    optimizer = plait.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    for epoch in range(args.epochs):
        optimizer.lr = 4e-3 * (1 - epoch / args.epochs)
        random.shuffle(training)
        for start in range(0, len(training), 32):
            train_step(model, optimizer, training[start : start + 32])
        uas, las = 100 * attachment_scores(model, dev)
        seconds = time.process_time()
        print(
            f"epoch {epoch + 1}: UAS {uas:.1f}, LAS {las:.1f}, {seconds:.0f} s of CPU", flush=True
        )


if __name__ == "__main__":
    main()

"""Training, an epoch at a time. Nothing depends on the clock, so any run can be repeated."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import NamedTuple

import plait
from plait import cluster
from plait.pretrained.internal import load_encoder
from plait.recipes._tagger.corpus import Example, batches, count_tags, count_words, deal
from plait.recipes._tagger.model import Network
from plait.recipes._tagger.scoring import evaluate
from plait.recipes._tagger.vocabulary import Vocabulary

_LEARNING_RATE = 7e-3
_PROJECTION_RATE = 1e-3
_ENCODER_RATE = 2e-4  # At a width of 384. It falls with the square of the width.
_WARMUP = 0.05  # The share of a run with an encoder over which the rates rise.


class Settings(NamedTuple):
    seed: int
    epochs: int
    patience: int
    batch: int  # In words.
    width: int
    encoder: str | None = None  # Its name or its folder.


class Epoch(NamedTuple):
    loss: float  # The mean over the tagged training words.
    accuracy: float  # On the held-out sentences, in percent.


def default_epochs(words: int, pretrained: bool = False) -> int:
    """Enough epochs to see 750,000 words, so a small treebank gets more of them."""
    if pretrained:  # An encoder has less to learn.
        return min(max(round(400_000 / words), 2), 10)
    return min(max(math.ceil(750_000 / words), 4), 20)


def default_batch(words: int) -> int:
    """A small treebank gets small batches, or it would have too few steps to learn from."""
    return min(max(words // 100, 50), 300)


def _optimizer(model: Network) -> plait.optim.Optimizer:
    """Pretrained weights learn slowly, or the first steps would undo what they know."""
    if (context := model.context) is None:
        return plait.optim.Adam(model.parameters(), clip=5)

    def inside(prefix: str) -> list[plait.Parameter]:
        return [p for name, p in model.named_parameters() if name.startswith(prefix)]

    slow = set(inside("context."))
    encoder_rate = _ENCODER_RATE * min(1, 384 / context.encoder.width) ** 2
    groups: list[dict[str, object]] = [
        {"params": [parameter for parameter in model.parameters() if parameter not in slow]},
        {"params": inside("context.project."), "lr": _PROJECTION_RATE},
        {"params": inside("context.encoder."), "lr": encoder_rate},
    ]
    return plait.optim.Adam(groups, lr=_LEARNING_RATE, clip=5)


class Training:
    """One training run. Between epochs, its attributes hold all that a checkpoint needs."""

    def __init__(self, examples: list[Example], held_out: list[Example], settings: Settings):
        self.examples, self.held_out, self.settings = examples, held_out, settings
        self.words = count_words(examples)
        plait.seed(settings.seed)
        encoder = None if settings.encoder is None else load_encoder(settings.encoder)
        self.model = Network(Vocabulary.of(examples), settings.width, encoder)
        self.optimizer = _optimizer(self.model)
        self.history: list[Epoch] = []
        self.best_weights = self.model.state_dict()

    @property
    def best_epoch(self) -> int:
        """The epoch with the best accuracy, counted from 1. The later one wins a tie."""
        return max((epoch.accuracy, number) for number, epoch in enumerate(self.history, 1))[1]

    @property
    def finished(self) -> bool:
        """Whether all epochs are done, or early stopping has ended the run."""
        accuracies = [epoch.accuracy for epoch in self.history]
        stale = len(accuracies) - 1 - accuracies.index(max(accuracies)) if accuracies else 0
        return len(accuracies) >= self.settings.epochs or stale >= self.settings.patience

    def run(self, threads: int, advance: Callable[[int], object]) -> Iterator[Epoch]:
        """Yield each epoch as it ends. `advance` gets the number of words in each step."""
        # Under `plait run`, all ranks go on from rank 0's state. Otherwise these lines do nothing.
        self.optimizer = plait.distribute(self.optimizer, reduce="sum")
        self.history = cluster.broadcast(self.history)
        while not self.finished:
            loss = sum(cluster.gather(self._pass_over_examples(threads, advance)))
            accuracy = cluster.broadcast(evaluate(self.model, self.held_out).accuracy)
            self.history.append(Epoch(loss / count_tags(self.examples), accuracy))
            if self.best_epoch == len(self.history):
                self.best_weights = self.model.state_dict()
            yield self.history[-1]
        self.model.load_state_dict(self.best_weights)

    def _pass_over_examples(self, threads: int, advance: Callable[[int], object]) -> float:
        settings, epoch = self.settings, len(self.history)
        shuffled = Random(f"{settings.seed} {epoch}").sample(self.examples, len(self.examples))
        total = settings.epochs * self.words
        warmup = int(_WARMUP * total) if self.model.context else 0
        schedule = plait.optim.LinearDecay(_LEARNING_RATE, steps=total, warmup=warmup)
        words_seen, loss = epoch * self.words, 0.0
        with ThreadPoolExecutor(threads) as pool:
            for batch in batches(shuffled, settings.batch):
                shares = deal(deal(batch, cluster.size())[cluster.rank()], threads)
                losses, gradients = zip(*pool.map(self._learn, shares, range(threads)), strict=True)
                self.optimizer.lr = schedule(words_seen)
                # The gradients are added in a fixed order, whichever thread ended first.
                self.optimizer.step(sum(gradients, plait.Gradients()) / settings.batch)
                loss += sum(losses)
                words_seen += count_words(batch)
                advance(count_words(batch))
        return loss

    def _learn(self, share: list[Example], thread: int) -> tuple[float, plait.Gradients]:
        if not share:
            return 0.0, plait.Gradients()
        # Each share has a seed of its own, so a checkpoint needs no random state.
        random = Random(f"{self.settings.seed} {self.optimizer.steps} {cluster.rank()} {thread}")
        with plait.Graph(seed=random.getrandbits(32)):
            loss = self.model.loss(share, dropout_rng=random)
            return loss.item(), plait.grad(loss)

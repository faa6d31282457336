"""What `plait tagger train` shows: a line for each epoch and, on a terminal, progress bars."""

import time
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import Progress

from plait.recipes.internal import corpus, training


class Display:
    def __init__(self, quiet: bool) -> None:
        console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, quiet=quiet)
        self.say = console.print
        self._bars = Progress(console=console, transient=True, disable=not console.is_terminal)
        self._this_epoch = self._bars.add_task("Reading", total=None)

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bars.stop()

    def begin(self, run: training.Training) -> None:
        self.say(
            f"Learning {len(run.model.vocabulary.tags):,} tags from {run.words:,} words, "
            f"with {corpus.count_words(run.held_out):,} more held out."
        )
        if run.history:
            self.say(f"Resuming after epoch {len(run.history)}.")
        total, done = run.settings.epochs * run.words, len(run.history) * run.words
        self._all_epochs = self._bars.add_task("In all", total=total, completed=done)
        self._begin_epoch(run)

    def advance(self, words: int) -> None:
        self._bars.advance(self._this_epoch, words)
        self._bars.advance(self._all_epochs, words)

    def end_epoch(self, run: training.Training) -> None:
        (loss, accuracy), epochs = run.history[-1], str(run.settings.epochs)
        self.say(
            f"  epoch {len(run.history):{len(epochs)}} of {epochs}: loss {loss:.3f}, "
            f"held-out accuracy {accuracy:.2f}%, {time.perf_counter() - self._began:.1f} s"
        )
        self._begin_epoch(run)

    def end(self, run: training.Training, out: Path) -> None:
        if len(run.history) < run.settings.epochs:
            self.say("Stopped early, as the held-out accuracy was no longer rising.")
        accuracy = run.history[run.best_epoch - 1].accuracy
        self.say(f"Wrote the model of epoch {run.best_epoch} ({accuracy:.2f}%) to {out}")

    def _begin_epoch(self, run: training.Training) -> None:
        self._began = time.perf_counter()
        if not run.finished:
            title = f"Epoch {len(run.history) + 1}"
            self._bars.reset(self._this_epoch, total=run.words, description=title)

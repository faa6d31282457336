"""The picture behind `plait tagger train --plot`. Importing this needs plait[plot]."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def draw(history: Sequence[tuple[float, float]], best_epoch: int, path: Path) -> None:
    """Each epoch's loss and accuracy, side by side, with a ring round the one that was kept."""
    epochs = range(1, len(history) + 1)
    losses, accuracies = zip(*history, strict=True)
    figure = Figure(figsize=(9, 3.6), dpi=150, layout="constrained")
    left, right = figure.subplots(1, 2)
    for axes, values, title in [
        (left, losses, "Training loss for each word"),
        (right, accuracies, "Held-out accuracy, %"),
    ]:
        axes.plot(epochs, values, marker="o", markersize=4)
        axes.set_title(title, loc="left")
        axes.set_xlabel("Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    best = accuracies[best_epoch - 1]
    label = f"Kept: epoch {best_epoch}, {best:.2f}%"
    right.plot(best_epoch, best, "o", markersize=11, fillstyle="none", color="black", label=label)
    right.legend(loc="lower right", frameon=False)
    left.set_ylim(bottom=0)
    figure.savefig(path)

import time
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import plait


def demo(
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training trees.")] = 6,
    seed: Annotated[int, typer.Option(help="Fixes the weights, the order and dropout.")] = 0,
) -> None:
    """Train a Tree-LSTM to guess the first word of a function's name from its body."""
    from plait.recipes.internal import demo as recipe
    from plait.recipes.internal import python_trees

    console = Console(highlight=False, markup=False)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        files = progress.track(python_trees.source_files(), description="Reading the library")
        training, held_out = python_trees.examples(files)
        if not training or not held_out:
            console.print(
                "The demo needs the standard library's .py files, and this Python has none."
            )
            raise typer.Exit(1)
        plait.seed(seed)
        model = recipe.Namer(training)
        console.print(
            f"Learning from {len(training):,} functions of Python's standard library whether a "
            f"name starts with {', '.join(model.labels[:-1])} or {model.labels[-1]}."
        )
        bar = progress.add_task("Training", total=epochs * len(training))
        steps, epoch_loss, trees = [], 0.0, 0
        start = time.perf_counter()
        for step in recipe.train(model, training, epochs, seed):
            steps.append(step)
            trees += step.trees
            epoch_loss += step.loss * step.trees / len(training)
            progress.advance(bar, step.trees)
            if trees % len(training) == 0:
                console.print(
                    f"  epoch {trees // len(training)} of {epochs}: loss {epoch_loss:.3f}"
                )
                epoch_loss = 0.0
        seconds = time.perf_counter() - start

    commonest, baseline = recipe.baseline(training, held_out)
    nodes, calls = sum(step.nodes for step in steps), sum(step.kernel_calls for step in steps)
    table = Table(show_header=False, box=None, pad_edge=False)
    accuracy = recipe.accuracy(model, held_out)
    table.add_row("Accuracy", f"{accuracy:.1%} on {len(held_out):,} functions of held-out modules")
    table.add_row("Baseline", f"{baseline:.1%}, by always guessing '{commonest}'")
    table.add_row("Speed", f"{trees / seconds:,.0f} trees a second, on {plait.instruction_set()}")
    table.add_row("Batching", f"{nodes:,} nodes in {calls:,} kernel calls")
    console.print()
    console.print(table)

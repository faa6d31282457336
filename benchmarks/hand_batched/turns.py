"""What the comparisons in this folder share: the sides take turns on one core, by CPU time."""

import argparse
import runpy
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

import plait


# Each side trains on its own batches of the same examples. A step gives the batch's loss.
class Side(NamedTuple):
    step: Callable[[Any], float]
    batches: Sequence[Any]


def load_example(name: str) -> SimpleNamespace:
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / name)))


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", action="store_true", help="show where plait's time goes")
    return parser


def torch_weights(model: plait.nn.Module) -> dict[str, torch.Tensor]:
    """Copies of a model's weights, by name, so that both sides start alike."""
    return {
        name: torch.tensor(parameter.numpy(), requires_grad=True)
        for name, parameter in model.named_parameters()
    }


def linear(weights: dict[str, torch.Tensor], name: str, x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x, weights[f"{name}.weight"].T, weights.get(f"{name}.bias"))


def torch_step(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def race(sides: dict[str, Side], count: int, unit: str, args: argparse.Namespace) -> None:
    """Prints each side's rate. The first side is plait's, and a pass covers `count` units."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    plait.set_num_threads(1)
    # This pass is not timed.
    losses = {name: [step(batch) for batch in batches] for name, (step, batches) in sides.items()}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(args.rounds):
        for name, (step, batches) in sides.items():
            start = time.process_time()
            for batch in batches:
                step(batch)
            rates[name].append(count / (time.process_time() - start))

    print(f"| Side | {unit} a second | plait's ratio | Its range | First loss |")
    print("|---|---|---|---|---|")
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(rates["plait"], own, strict=True)]
        print(
            f"| {name} | {statistics.median(own):,.0f} | {statistics.median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} | {losses[name][0]:.4f} |"
        )
    if args.profile:
        with plait.profile() as report:
            for batch in sides["plait"].batches:
                sides["plait"].step(batch)
        print(report)

"""Time training on a GPU, beside hand-batched PyTorch on the same card and plait on the CPU.

Every figure is examples a second, over the same batches, after some steps of warming up. Each step
reads its loss, so the card's work is included.
"""

import argparse
import importlib
import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import corpora
import engines
import numpy as np

TREE_SIZES = list(itertools.product([32, 256], [128, 1024]))  # Batch, width.
OTHER_MODELS = ["tagger", "char_tagger", "lm"]
LAYERS, WIDTH, HEADS, HIDDEN, TOKENS = 6, 384, 12, 1536, 64  # The shape of all-MiniLM-L6-v2.


def rate(setup: engines.Setup, batch: int, seconds: float) -> float:
    examples, step = setup
    batches = [examples[at : at + batch] for at in range(0, len(examples) - batch + 1, batch)]
    for _ in range(2):  # The first round warms up, and compiles what is used most.
        start = time.perf_counter()
        for steps, examples in enumerate(itertools.cycle(batches), 1):  # noqa: B007
            step(examples)
            if (elapsed := time.perf_counter() - start) > seconds:
                break
    return steps * batch / elapsed


def plait_step(model: Any, loss: Callable[[Any], Any], device: str) -> Callable[[list[Any]], float]:
    import plait

    optimizer = plait.optim.Adam(model.to(device).parameters())

    def step(batch: list[Any]) -> float:
        with plait.Graph(device=device):
            total = plait.add_n([loss(example) for example in batch])
            optimizer.step(plait.grad(total))
        return total.item()

    return step


def on_plait(name: str, data: Path | None, width: int, device: str) -> engines.Setup:
    import native_models

    import plait

    if name == "tree":
        tree = native_models.Tree(data, width)
        return tree.examples, plait_step(tree, tree, device)
    if name == "encoder":
        model = plait.nn.Module()
        model.layers = [
            plait.nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, dropout=0.0)
            for _ in range(LAYERS)
        ]

        def loss(x: Any) -> plait.Tensor:
            x = plait.tensor(x)
            for layer in model.layers:
                x = layer(x)
            return x.mean()

        return sentences(), plait_step(model, loss, device)
    sys.argv[1:] = [] if device == "cpu" else ["--dynet-gpu"]
    importlib.import_module("plait.dynet")
    return engines.on_dynet_api("plait", name, data, "train")


def on_torch(name: str, data: Path | None, width: int, device: str) -> engines.Setup:
    import torch
    import torch_models

    class OnDevice(torch.overrides.TorchFunctionMode):
        """Makes the models' inputs on the card. The lengths of sequences must stay on the host."""

        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            placed = {"device": device} if function in (torch.tensor, torch.empty) else {}
            return function(*args, **(kwargs or {}) | placed)

    if name == "encoder":
        layer = torch.nn.TransformerEncoderLayer(
            WIDTH, HEADS, HIDDEN, 0.0, "gelu", batch_first=True
        )
        encoder = torch.nn.TransformerEncoder(layer, LAYERS)
        built = sentences(), [encoder], lambda batch: encoder(torch.tensor(np.stack(batch))).mean()
    else:
        built = (
            torch_models.tree(data, width) if name == "tree" else torch_models.MODELS[name](data)
        )
    examples, modules, loss = built
    for module in modules:
        module.to(device)

    def loss_on_device(batch: list[Any]) -> torch.Tensor:
        with OnDevice():
            return loss(batch)

    return examples, engines.torch_step(modules, loss_on_device)


def sentences() -> list[Any]:
    return list(np.random.default_rng(0).random((256, TOKENS, WIDTH), np.float32))


def lap(
    engine: Any, device: str, name: str, batch: int, width: int, args: argparse.Namespace
) -> float:
    return rate(engine(name, args.data, width, device), batch, args.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    corpora.add_data_option(parser)
    parser.add_argument("--seconds", type=float, default=2, help="how long each figure is timed")
    parser.add_argument("--device", default="cuda:0", help="'cpu' tries this script with no GPU")
    args = parser.parse_args()
    cases = [("tree", *sizes) for sizes in TREE_SIZES]
    cases += [*((name, 32, 128) for name in OTHER_MODELS), ("encoder", 32, WIDTH)]
    sides = [(on_plait, args.device), (on_torch, args.device), (on_plait, "cpu")]
    # A process for each side, since DyNet's API reads its flags once. They take turns.
    processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in sides]
    print(f"Examples a second on {args.device}, with {corpora.describe(args.data)}.\n")
    print("| Model | Batch | Width | plait | PyTorch | plait on the CPU | plait / PyTorch |")
    print("|---|---|---|---|---|---|---|")
    for case in cases:
        rates = [
            process.submit(lap, *side, *case, args).result()
            for process, side in zip(processes, sides, strict=True)
        ]
        cells = [*case, *(f"{found:,.0f}" for found in rates), f"{rates[0] / rates[1]:.2f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()

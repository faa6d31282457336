"""Time models on a GPU, beside hand-batched PyTorch on the same card and plait on the CPU.

Every figure is examples a second, in the best of several rounds over the same batches. The early
rounds warm up, and compile what is used most. Each step reads its result, so the card's work
counts. The decoder continues prompts, and the others train.
"""

import argparse
import importlib.util
import itertools
import math
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import corpora
import engines
import gpu_decoders
import numpy as np

Case = tuple[str, int, int]  # A model, a batch size and a width.

ROUNDS = 4
TREES = ["tree", "compiled_tree"]  # The second has its cell under plait.compile.
OTHER_MODELS = ["tagger", "char_tagger", "lm"]
LAYERS, WIDTH, HEADS, HIDDEN, TOKENS = 6, 384, 12, 1536, 64  # The shape of all-MiniLM-L6-v2.


def rate(setup: engines.Setup, batch: int, seconds: float) -> float:
    examples, step = setup
    batches = [examples[at : at + batch] for at in range(0, len(examples) - batch + 1, batch)]
    rates = []
    for _ in range(ROUNDS):
        start, done = time.perf_counter(), 0
        for chosen in itertools.cycle(batches):
            if not math.isfinite(loss := step(chosen)):
                raise FloatingPointError(f"expected a finite loss, got {loss}")
            done += batch
            if (elapsed := time.perf_counter() - start) > seconds:
                break
        rates.append(done / elapsed)
    return max(rates)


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

    if name == "decoder":
        return gpu_decoders.on_plait(device)
    if name in TREES:
        tree = native_models.MODELS[name](data, width)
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
    sys.argv[1:] = [] if device == "cpu" else ["--dynet-devices", device.replace("cuda", "GPU")]
    importlib.import_module("plait.dynet")
    return engines.on_dynet_api("plait", name, data, "train")


def on_torch(name: str, data: Path | None, width: int, device: str) -> engines.Setup:
    import torch
    import torch_models

    if name == "decoder":
        return gpu_decoders.on_torch(device)
    card = torch.device(device)
    if name in TREES:
        examples, modules, loss = torch_models.tree(data, width, card)
    elif name == "encoder":
        layer = torch.nn.TransformerEncoderLayer(
            WIDTH, HEADS, HIDDEN, 0.0, "gelu", batch_first=True
        )
        examples, modules = sentences(), [torch.nn.TransformerEncoder(layer, LAYERS)]

        def loss(batch: list[Any]) -> torch.Tensor:
            return modules[0](torch.from_numpy(np.stack(batch)).to(card)).mean()

    else:
        examples, modules, loss = torch_models.MODELS[name](data, device=card)
    return examples, engines.torch_step([module.to(card) for module in modules], loss)


def sentences() -> list[Any]:
    return list(np.random.default_rng(0).random((256, TOKENS, WIDTH), np.float32))


def lap(engine: Any, device: str, case: Case, args: argparse.Namespace) -> float:
    name, batch, width = case
    return rate(engine(name, args.data, width, device), batch, args.seconds)


def describe_torch(device: str) -> str | None:
    """None if there is no PyTorch that can use the device."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    if device != "cpu" and not torch.cuda.is_available():
        return None
    card = "the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    return f"PyTorch {torch.__version__} on {card}"


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    corpora.add_data_option(parser)
    models = [*TREES, *OTHER_MODELS, "encoder", "decoder"]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--batches", nargs="+", type=int, default=[32, 256], help="of the trees")
    parser.add_argument("--widths", nargs="+", type=int, default=[128, 1024], help="of the trees")
    parser.add_argument("--seconds", type=float, default=0.75, help="the length of a round")
    parser.add_argument("--device", default="cuda:0", help="'cpu' tries this script with no GPU")
    args = parser.parse_args()
    cases: list[Case] = [*itertools.product(TREES, args.batches, args.widths)]
    cases += [("encoder", 32, WIDTH), ("decoder", 32, gpu_decoders.WIDTH)]
    cases += [(name, 32, 128) for name in OTHER_MODELS]
    sides = [(on_plait, args.device), (on_torch, args.device), (on_plait, "cpu")]
    # A process for each side, since DyNet's API reads its flags once. They take turns.
    processes = [new_process() for _ in sides]
    peer = processes[1].submit(describe_torch, args.device).result()
    beside = peer or "no PyTorch, since none here can use the card"
    print(f"Examples a second, beside {beside}, on {corpora.describe(args.data)}.\n")
    columns = ["Model", "Batch", "Width", "plait", "PyTorch", "plait on the CPU"]
    print("|", " | ".join([*columns, "plait / PyTorch", "GPU / CPU"]), "|\n" + "|---" * 8 + "|")
    failed = False
    for case in (case for case in cases if case[0] in args.models):
        rates = []
        for number, side in enumerate(sides):
            if number == 1 and not peer:
                rates.append(math.nan)
                continue
            try:
                rates.append(processes[number].submit(lap, *side, case, args).result())
            except Exception:
                # A fault on the card spoils its process, but should not cost the rest of the table.
                traceback.print_exc()
                processes[number].shutdown()
                processes[number], failed = new_process(), True
                rates.append(math.nan)
        ratios = (f"{rates[0] / other:.2f}" for other in rates[1:])
        cells = [*map(str, case), *(f"{found:,.0f}" for found in rates), *ratios]
        print("|", " | ".join(cells).replace("nan", "none"), "|", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()

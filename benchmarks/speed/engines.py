"""Sets a model up on an engine. Each function gives the examples, and a step that takes a batch.

The imports are inside the functions, because no one Python has every engine.
"""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Setup = tuple[list[Any], Callable[[list[Any]], float]]

JAX_CACHE = Path(__file__).resolve().parents[2] / "build/jax-cache"
LAYERS, UNITS, CLASSES = 3, 1024, 10  # Of the dense network.


def on_dynet_api(engine: str, name: str, data: Path | None, mode: str) -> Setup:
    import dynet_models
    import numpy as np
    import other_models

    # DyNet reads its flags when it is imported.
    flags = ["--dynet-mem", "2048", "--dynet-autobatch", str(int(engine == "dynet-autobatch"))]
    sys.argv[1:] = [] if engine == "plait" else flags
    dy = importlib.import_module("plait.dynet" if engine == "plait" else "dynet")
    model = dy.ParameterCollection()
    if name in other_models.MODELS:
        examples, loss = other_models.MODELS[name](dy, model)
    else:
        examples, loss = dynet_models.MODELS[name](dy, model, data)
    random = np.random.default_rng(0)  # DyNet and plait start alike, so that losses compare.
    for parameter in model.parameters_list():
        parameter.set_value(random.normal(0, 0.05, parameter.shape()))
    for table in model.lookup_parameters_list():
        table.init_from_array(random.normal(0, 0.05, table.shape()))
    trainer = dy.AdamTrainer(model)
    if mode != "clip":
        trainer.set_clip_threshold(-1.0)
    options = {"precision": mode} if mode == "bfloat16" else {}

    # DyNet's trainer does not keep its model alive, so the step holds on to it.
    def step(batch: list[Any], model: object = model) -> float:
        dy.renew_cg(**options)
        total = dy.esum([loss(example) for example in batch])
        value = total.value()
        if mode != "infer":
            total.backward()
            trainer.update()
        return value

    return examples, step


def on_native_api(name: str, data: Path | None) -> Setup:
    import native_models

    import plait

    plait.seed(0)  # So that two releases' losses can be compared.
    model = native_models.MODELS[name](data)
    optimizer = plait.optim.Adam(model.parameters())

    def step(batch: list[Any]) -> float:
        with plait.Graph():
            loss = plait.add_n([model(example) for example in batch])
            optimizer.step(plait.grad(loss))
        return loss.item()

    return model.examples, step


def on_torch(name: str, data: Path | None, mode: str) -> Setup:
    import torch
    import torch_models

    torch.set_num_threads(1)
    examples, modules, loss = torch_models.MODELS[name](data)
    if mode == "infer":
        return examples, torch.inference_mode()(lambda batch: loss(batch).item())
    if mode == "bfloat16":
        loss = torch.autocast("cpu", torch.bfloat16)(loss)
    return examples, torch_step(modules, loss)


def torch_step(
    modules: list[Any], loss: Callable[[list[Any]], Any]
) -> Callable[[list[Any]], float]:
    import torch

    tables = [module for module in modules if isinstance(module, torch.nn.Embedding)]
    dense = [p for module in modules if module not in tables for p in module.parameters()]
    sparse = [table.weight for table in tables]
    optimizers = [torch.optim.SparseAdam(sparse)] if sparse else []
    optimizers.append(torch.optim.Adam(dense, fused=True))

    def step(batch: list[Any]) -> float:
        total = loss(batch)
        total.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return total.item()

    return step


def on_jax(name: str, data: Path | None) -> Setup:
    import jax
    import jax_models

    jax.config.update("jax_compilation_cache_dir", str(JAX_CACHE))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return jax_models.MODELS[name](data)


def dense_network(engine: str, size: int, cores: int) -> Setup:
    """Every step trains on the same matrix of `size` rows, so the examples only count steps."""
    import numpy as np

    random = np.random.default_rng(0)
    x, labels = random.random((size, UNITS), np.float32), random.integers(CLASSES, size=size)
    widths = [UNITS] * LAYERS + [CLASSES]
    if engine == "torch":
        import torch

        torch.set_num_threads(cores)
        parts = [part for n in widths for part in (torch.nn.Linear(UNITS, n), torch.nn.ReLU())]
        network = torch.nn.Sequential(*parts[:-1])
        adam = torch.optim.Adam(network.parameters(), lr=1e-5, fused=True)

        def step(_: list[Any]) -> float:
            loss = torch.nn.functional.cross_entropy(network(torch.tensor(x)), torch.tensor(labels))
            adam.zero_grad()
            loss.backward()
            adam.step()
            return loss.item()

    else:
        import plait

        layers = [plait.nn.Linear(UNITS, n) for n in widths]
        optimizer = plait.optim.Adam([p for layer in layers for p in layer.parameters()], lr=1e-5)

        def step(_: list[Any]) -> float:
            with plait.Graph():
                hidden = plait.tensor(x)
                for layer in layers[:-1]:
                    hidden = plait.relu(layer(hidden))
                loss = plait.cross_entropy(layers[-1](hidden), labels).mean()
                optimizer.step(plait.grad(loss))
            return loss.item()

    return [None] * 24 * size, step

"""Time one job on one engine in a process of its own, and print a line of JSON.

usage: one_lap.py YARDSTICK CORES JOB ENGINE MODEL BATCH
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Step = Callable[[list[Any]], float]
LAYERS, UNITS, CLASSES = 3, 1024, 10


def dynet_step(job: str, engine: str, name: str) -> tuple[list[Any], Step]:
    import numpy as np

    batching = str(int(engine == "dynet-autobatch"))
    sys.argv[1:] = ["--dynet-mem", "2048", "--dynet-autobatch", batching]
    dy = importlib.import_module("plait.dynet" if engine == "plait" else "dynet")
    models = importlib.import_module("other_models" if job == "other" else "dynet_models")
    model, random = dy.ParameterCollection(), np.random.default_rng(0)
    examples, loss = getattr(models, name)(dy, model)
    for parameter in model.parameters_list():
        parameter.set_value(random.normal(0, 0.05, parameter.shape()))
    for table in model.lookup_parameters_list():
        table.init_from_array(random.normal(0, 0.05, table.shape()))
    trainer = dy.AdamTrainer(model)
    if job == "unclipped":
        trainer.set_clip_threshold(-1.0)

    def step(batch: list[Any], keep_alive: object = model) -> float:
        dy.renew_cg()
        total = dy.esum([loss(example) for example in batch])
        value = total.value()
        if job != "infer":
            total.backward()
            trainer.update()
        return value

    return examples, step


def native_step(name: str) -> tuple[list[Any], Step]:
    import native_models

    import plait

    model = native_models.MODELS[name]()
    optimizer = plait.optim.Adam(model.parameters())

    def step(batch: list[Any]) -> float:
        with plait.Graph():
            loss = plait.add_n([model(example) for example in batch])
            optimizer.step(plait.grad(loss))
        return loss.item()

    return model.examples, step


def torch_inference_step(name: str) -> tuple[list[Any], Step]:
    import torch
    import torch_models

    torch.set_num_threads(1)
    examples, _, loss = getattr(torch_models, name)()
    return examples, torch.inference_mode()(lambda batch: loss(batch).item())


def dense_step(engine: str, size: int, cores: int) -> tuple[list[Any], Step]:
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


def main() -> None:
    yardstick, cores, job, engine, name, size = sys.argv[1:]
    cores, size = int(cores), int(size)
    sys.path.append(yardstick)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])
    if job == "dense":
        examples, step = dense_step(engine, size, cores)
    elif engine == "torch":
        examples, step = torch_inference_step(name)
    else:
        examples, step = native_step(name) if engine == "native" else dynet_step(job, engine, name)
    if job != "dense":
        examples = examples[: size + (192 if job == "other" else 640)]
    batches = [examples[start : start + size] for start in range(0, len(examples), size)]
    step(batches[0])
    start = time.perf_counter()
    loss = sum(step(batch) for batch in batches[1:])
    rate = (len(examples) - size) / (time.perf_counter() - start)
    print(json.dumps({"rate": rate, "loss": loss}))


if __name__ == "__main__":
    main()

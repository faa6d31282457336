"""Random modules give the plain values and gradients in every way that plait can run them.

A way is a function from examples to an `Outcome`. A new feature adds one to `ways`.
"""

import os
import random
import types
from typing import NamedTuple

import numpy as np
import pytest
from closeness import assert_close
from concurrency import in_threads

import plait
from plait import nn

WIDTH, WORDS = 4, 6
SEEDS = range(int(os.environ.get("PLAIT_TEST_MODULES", 25)))


class Model(nn.Module):
    """A random chain of steps, each of which reads some Python state."""

    def __init__(self, draw):
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.tied = self.embed.weight.T
        self.layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        self.norm, self.cell = nn.LayerNorm(WIDTH), nn.GRUCell(WIDTH, WIDTH)
        self.settings = types.SimpleNamespace(scale=1.0, head=0)
        self.mask = np.ones(WIDTH, np.float32)
        self.is_residual = False
        temperature = 1.0

        def set_temperature(value):
            nonlocal temperature
            temperature = value

        self.set_temperature, self.cool = set_temperature, lambda x: x / temperature
        steps = [self.heads, self.scaled, self.recur, self.halves, self.through_table, self.cool]
        self.steps = draw.choices(steps + [self.branch] * draw.randrange(2), k=4)

    def heads(self, x):
        return plait.tanh([layer(x) for layer in self.layers][self.settings.head])

    def scaled(self, x):
        y = self.norm(x) * self.settings.scale * self.mask
        return x + y if self.is_residual else y

    def recur(self, x):
        return self.cell(x, plait.stop_gradient(self.layers[0](x)))

    def halves(self, x):
        return plait.concat([x[2:], plait.sin(x[:2])])

    def through_table(self, x):
        return plait.tanh(x @ self.tied)[:WIDTH]

    def branch(self, x):
        return self.layers[1](x) if x.sum() > 0.123 else -x

    def __call__(self, word):
        x = self.embed(word)
        for step in self.steps:
            x = step(x)
        return (x * plait.tensor([1.0, -2.0, 0.5, 3.0])).sum()


def adapted(model, draw):
    """Some of its layers have adapters that are not zero, and its table is trained too."""
    model = plait.adapt(model, rank=2, alpha=3, layers=draw.sample(["0", "1", "2"], 2))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.assign([[draw.gauss(0, 0.4) for _ in row] for row in parameter.numpy()])
    model.embed.unfreeze()
    return model


def change(model, draw, gradients):
    parameter, value = draw.choice(model.parameters()), draw.uniform(0.5, 2)
    trained = {p: g for p, g in gradients.items() if g is not None}
    draw.choice(
        [
            lambda: parameter.assign(parameter.numpy() * value),
            lambda: model.load_state_dict({k: v * value for k, v in model.state_dict().items()}),
            lambda: trained and plait.optim.SGD(trained, lr=0.01).step(plait.Gradients(trained)),
            lambda: setattr(parameter, "requires_grad", not parameter.requires_grad),
            lambda: setattr(model.settings, "scale", value),
            lambda: setattr(model.settings, "head", draw.randrange(3)),
            lambda: setattr(model, "is_residual", not model.is_residual),
            lambda: model.mask.fill(value),
            lambda: model.set_temperature(value),
            lambda: model.layers.reverse(),
            lambda: draw.shuffle(model.steps),
        ]
    )()


class Outcome(NamedTuple):
    values: list
    gradients: dict | None = None  # By parameter, with None where there is no gradient.


def outcome(model, losses, gradients):
    found = {p: gradients[p].numpy() if p in gradients else None for p in model.parameters()}
    return Outcome([loss.item() for loss in losses], found)


def in_graph(model, examples, call=None, **options):
    with plait.Graph(**options):
        losses = [(call or model)(example) for example in examples]
        return outcome(model, losses, plait.grad(plait.add_n(losses)))


def before_the_graph(model, examples):
    losses = [model(example) for example in examples]
    with plait.Graph():
        return outcome(model, losses, plait.grad(plait.add_n(losses)))


def in_map(model, examples, call=None):
    losses = plait.map(call or model, examples, grad=True)
    return outcome(model, losses, plait.grad(plait.add_n(losses)))


def in_map_in_graph(model, examples):
    with plait.Graph():
        losses = plait.map(model, examples, batch=2, grad=True)
        return outcome(model, losses, plait.grad(plait.add_n(losses)))


def in_batcher(model, examples, call):
    with plait.Batcher(lambda example: call(example).item()) as batcher:
        return Outcome(in_threads(len(examples), lambda at: batcher(examples[at])))


def on_threads(model, examples, call):
    def one(at):
        with plait.Graph():
            loss = call(examples[at])
            return loss, plait.grad(loss)

    losses, gradients = zip(*in_threads(len(examples), one), strict=True)
    return outcome(model, losses, sum(gradients))


def by_recorded_pass(model, examples, call):
    with plait.Graph():
        losses = [call(example) for example in examples]
        return outcome(model, losses, plait.grad(plait.add_n(losses), create_graph=True))


def penalized(model):
    """Its loss holds its gradients."""

    def loss(word):
        gradients = plait.grad(plain := model(word), create_graph=True)
        return plain + sum(plait.sin(gradient).mean() for _, gradient in gradients.items())

    return loss


def ways(model):
    compiled, recomputed = plait.compile(model), plait.recompute(model)
    both = plait.recompute(compiled)
    return {
        "passes": lambda examples: in_graph(model, examples),
        "compiled": lambda examples: in_graph(model, examples, compiled),
        "before the graph": lambda examples: before_the_graph(model, examples),
        "map": lambda examples: in_map(model, examples),
        "compiled, in map": lambda examples: in_map(model, examples, compiled),
        "map in a graph": lambda examples: in_map_in_graph(model, examples),
        "batcher": lambda examples: in_batcher(model, examples, compiled),
        "threads": lambda examples: on_threads(model, examples, compiled),
        "recomputed, in map": lambda examples: in_map(model, examples, recomputed),
        "recomputed, create_graph": lambda examples: by_recorded_pass(model, examples, both),
    }


def second_order_ways(model):
    loss, lean = penalized(model), penalized(plait.recompute(plait.compile(model)))
    return {
        "plain": lambda examples: in_graph(model, examples, loss, batching=False),
        "recomputed and compiled, in map": lambda examples: in_map(model, examples, lean),
        "threads": lambda examples: on_threads(model, examples, loss),
    }


def ways_with_pytorch(model):
    torch = pytest.importorskip("torch")
    names = {parameter: name for name, parameter in model.named_parameters()}
    compiled = plait.compile(model)
    wrapped = plait.torch.wrap(model, lambda _, examples: [compiled(each) for each in examples])

    def run(examples):
        wrapped.zero_grad()
        losses = torch.stack(wrapped(examples))
        if losses.requires_grad:
            losses.sum().backward()
        theirs = dict(wrapped.named_parameters())
        found = {parameter: theirs[name].grad for parameter, name in names.items()}
        dense = {p: g if g is None else g.to_dense().numpy() for p, g in found.items()}
        return Outcome(losses.tolist(), dense)

    return {"PyTorch": run}


@pytest.mark.parametrize("ways_of", [ways, second_order_ways, ways_with_pytorch])
@pytest.mark.parametrize("seed", SEEDS)
def test_every_way_gives_the_plain_values_and_gradients(seed, ways_of):
    plait.seed(seed)
    model = Model(draw := random.Random(seed))
    model = adapted(model, draw) if seed % 3 == 2 else model
    all_ways = ways_of(model)
    run_plain = all_ways.pop("plain", lambda examples: in_graph(model, examples, batching=False))
    for turn in range(2 if ways_of is second_order_ways else 8):
        examples = [plait.tensor(draw.randrange(WORDS)) for _ in range(3)]
        plain = run_plain(examples)
        for name, run in all_ways.items():
            found, what = run(examples), f"{name}, at turn {turn}"
            assert_close(found.values, plain.values, 1e-4, what)
            for parameter, gradient in (found.gradients or {}).items():
                wanted = plain.gradients[parameter]
                assert (gradient is None) == (wanted is None), what
                if wanted is not None:
                    assert_close(gradient, wanted, 1e-3, what)
        change(model, draw, plain.gradients)

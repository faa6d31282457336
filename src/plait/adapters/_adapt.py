"""Copies of a model with and without adapters."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from plait._base import Array, between_commits, describe, real_number, whole_number
from plait.engine import Parameter, Tensor
from plait.engine.internal import read_weights, weight_generator
from plait.nn import Linear, Module
from plait.nn.internal import AdaptedLinear, Adapter, KeptElsewhere, modules_of, unwrapped, walk
from plait.pretrained import Decoder, Encoder
from plait.pretrained.internal import Stored, stored_in

Model = TypeVar("Model", bound=Module)


class Target(NamedTuple):
    """The outputs of a layer that one adapter serves. A decoder's `qkv` has three of these."""

    layer: Linear
    path: str
    first: int
    outputs: int
    transposed: bool  # Whether PyTorch's layer has its outputs first.


def adapt(
    model: Model,
    *,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
    layers: Iterable[str] | None = None,
) -> Model:
    """A model like `model` whose `nn.Linear` layers have low-rank adapters (LoRA), to be trained.

    It shares the weights of `model`, which this freezes. At first the two give the same results.
    An encoder's head for labels is copied instead, and is trained along with the adapters.

    Args:
        alpha: An adapter's output is scaled by `alpha / rank`. By default that is 1.
        dropout: The rate on each adapter's input.
        layers: Names such as `"output"`, or a checkpoint's such as `"q_proj"`. Each picks the
            layers whose dotted names end with it. By default all are picked, but for the head of a
            pretrained model.
    """
    rank = whole_number("adapt", "a rank", rank, least=1)
    scale = 1.0 if alpha is None else real_number("adapt", "an alpha", alpha, 1e-30) / rank
    dropout = real_number("adapt", "a dropout rate", dropout, 0, 1)
    targets, adapters = targets_of("adapt", model), {}
    for name in targets if layers is None else _picked(targets, layers):
        inputs, first, outputs = len(targets[name].layer.weight), *targets[name][2:4]
        down = weight_generator().uniform(-1, 1, (inputs, rank)) / math.sqrt(inputs)  # As in PEFT.
        up = np.zeros((rank, outputs))
        adapters[name] = Adapter(Parameter(down), Parameter(up), scale, dropout, first)
    return with_adapters("adapt", model, targets, adapters)


def merge_adapters(model: Model) -> Model:
    """A copy of `model` in which each adapter has been added to its layer's matrix.

    It shares no weights, and is frozen. Those matrices are float32 even if they were narrow, since
    rounding them again would lose much of a small change.
    """
    layers = adapted_layers("merge_adapters", model)
    values = read_trained(model, layers)
    heads = head_parameters(model).values()
    copies: dict[int, object] = {id(one): Parameter(values[one]).to(one.device) for one in heads}
    for layer in layers:
        matrix = layer.weight.numpy().copy()
        for one in layer.adapters:
            down, up = values[one.down], values[one.up]
            matrix[:, one._first : one._first + up.shape[1]] += one._scale * down @ up
        plain = Linear.__new__(Linear)
        plain.weight = Parameter(matrix).to(layer.weight.device)
        plain.bias, copies[id(layer)] = copy.deepcopy(layer.bias, copies), plain
    merged = copy.deepcopy(model, copies)
    merged.freeze()
    return merged


def targets_of(owner: str, model: Module) -> dict[str, Target]:
    """By their names in PyTorch, which inside a pretrained model are those of its checkpoint."""
    members = {member.path: member.value for member in walk(_checked(owner, model))}
    targets = {}
    for member in walk(model):
        layer, path = member.value, member.path
        if type(layer) not in (Linear, AdaptedLinear) or not member.is_first:
            continue
        assert isinstance(layer, Linear)
        stored, prefix = Stored([f"{path}.weight"], transposed=True), ""
        for at in member.owners:
            if isinstance(outer := members[at], Decoder | Encoder):
                prefix = f"{at}.".lstrip(".")
                own = path.removeprefix(prefix)
                is_in_stack = own.startswith("layers.")
                stored = stored_in(outer, f"{own}.weight") if is_in_stack else Stored([])
        first = 0
        for name, outputs in zip(
            stored.names, stored.widths or layer.weight.shape[1:], strict=False
        ):
            name = prefix + name.removesuffix(".weight")
            targets[name] = Target(layer, path, first, outputs, stored.transposed)
            first += outputs
    return targets


def head_parameters(model: Module) -> dict[str, Parameter]:
    """Those of each encoder's head for labels, by their names in PyTorch."""
    return {
        f"{at}.{stored_in(encoder, f'head.{name}').names[0]}".lstrip("."): parameter
        for at, encoder in modules_of(model)
        if isinstance(encoder, Encoder) and encoder.head and encoder.labels
        for name, parameter in encoder.head.named_parameters()
    }


def with_adapters(
    owner: str, model: Model, targets: Mapping[str, Target], adapters: Mapping[str, Adapter]
) -> Model:
    if any(isinstance(module, AdaptedLinear) for _, module in modules_of(model)):
        raise ValueError(
            f"[{owner}] expected a model with no adapters yet; pass the one that it was made from, "
            "or plait.merge_adapters(model)"
        )
    if not adapters:
        raise ValueError(f"[{owner}] expected an nn.Linear to adapt, got none in {model!r}")
    by_layer: dict[Linear, list[Adapter]] = {}
    for name, target in targets.items():
        if name in adapters:
            by_layer.setdefault(target.layer, []).append(
                adapters[name].to(target.layer.weight.device)
            )
    # `deepcopy` takes these as the copies that it has already made. Only the holders are copied.
    held = [member.value for member in walk(model)]
    copies = {id(one): one for one in held if isinstance(one, Tensor | KeptElsewhere)}
    for parameter in head_parameters(model).values():
        copies[id(parameter)] = Parameter(parameter.numpy()).to(parameter.device)
    made = {id(layer): AdaptedLinear(layer, own) for layer, own in by_layer.items()}
    adapted = copy.deepcopy(model, copies | made)
    for path, module in modules_of(adapted):
        if id(module) in made:
            raise ValueError(
                f"[{owner}] expected a model that can be copied, got {path}, which the copy would "
                "share with it; keep that layer in an attribute of the instance"
            )
    model.freeze()
    return adapted


def adapted_layers(owner: str, model: Module) -> list[AdaptedLinear]:
    found = (one for _, one in modules_of(_checked(owner, model)) if isinstance(one, AdaptedLinear))
    if not (layers := list(dict.fromkeys(found))):
        raise ValueError(
            f"[{owner}] expected a model with adapters, as plait.adapt returns, got {model!r}"
        )
    return layers


def read_trained(model: Module, layers: list[AdaptedLinear]) -> dict[Parameter, Array]:
    """The adapters' matrices and the heads, all from between the same two steps."""
    parameters = [p for layer in layers for one in layer.adapters for p in (one.down, one.up)]
    parameters += head_parameters(model).values()
    return dict(zip(parameters, between_commits(lambda: read_weights(parameters)), strict=True))


def ends_with(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


def _checked(owner: str, model: Module) -> Module:
    if not isinstance(unwrapped(model), Module):
        raise TypeError(f"[{owner}] expected a plait.nn.Module, got {describe(model)}")
    return model


def _picked(targets: Mapping[str, Target], ends: Iterable[str]) -> list[str]:
    if isinstance(ends, str) or not isinstance(ends, Iterable):
        raise TypeError(f"[adapt] expected a list of layers' names, got {describe(ends)}")
    picked: set[str] = set()
    for end in ends:
        found = [n for n, one in targets.items() if ends_with(n, end) or ends_with(one.path, end)]
        if not found:
            known = dict.fromkeys(name.rpartition(".")[2] for name in targets)
            raise ValueError(
                f"[adapt] expected the name of an nn.Linear, got {end!r}; there are {list(known)}"
            )
        picked.update(found)
    if not picked:
        raise ValueError("[adapt] expected the names of some layers, got none; None picks them all")
    return [name for name in targets if name in picked]

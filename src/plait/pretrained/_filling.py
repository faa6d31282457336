"""Gives a model its weights one at a time, so that it is never whole in float32 first."""

from collections.abc import Callable

from plait import nn
from plait._base import Array
from plait.engine.internal import WEIGHT_FORMATS, encoded_parameter
from plait.nn.internal import Unfilled, modules_of

# The values of a parameter, from its dotted name and what stands in its place.
Source = Callable[[str, Unfilled], Array]


def at_random(name: str, unfilled: Unfilled) -> Array:
    return unfilled.initial_values()


def fill(model: nn.Module, source: Source, weights: str) -> None:
    """The model's layers were made under `shapes_only`."""
    for path, module in modules_of(model):
        for key, unfilled in list(vars(module).items()):
            if isinstance(unfilled, Unfilled):
                name, is_table = f"{path}.{key}".lstrip("."), isinstance(module, nn.Embedding)
                parameter = encoded_parameter(source(name, unfilled), weights, name, is_table)
                setattr(module, key, parameter)
    if weights != "float32":
        model.freeze()


def check_format(owner: str, weights: object) -> None:
    if not isinstance(weights, str) or weights not in WEIGHT_FORMATS:
        choices = ", ".join(f'"{name}"' for name in WEIGHT_FORMATS)
        raise ValueError(f"[{owner}] expected weights to be one of {choices}, got {weights!r}")

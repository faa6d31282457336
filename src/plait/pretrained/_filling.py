"""Gives a model its weights one at a time, so that it is never whole in float32 first."""

import math
from collections.abc import Callable, Collection

from plait import nn
from plait._base import Array
from plait.engine import Parameter
from plait.engine.internal import WEIGHT_FORMATS, encoded_parameter
from plait.nn.internal import Unfilled, modules_of

# The values of a parameter, from its dotted name and what stands in its place.
Source = Callable[[str, Unfilled], Array]


def at_random(name: str, unfilled: Unfilled) -> Array:
    return unfilled.initial_values()


def fill(model: nn.Module, source: Source, weights: str, floats: Collection[str] = ()) -> None:
    """The model's layers were made under `shapes_only`. The named ones stay in float32."""
    places = [
        (f"{path}.{key}".lstrip("."), module, key, value)
        for path, module in modules_of(model)
        for key, value in vars(module).items()
        if isinstance(value, Unfilled)
    ]
    # A matrix is whole in float32 for a moment, so the largest go first, while there is room.
    for name, module, key, unfilled in sorted(places, key=lambda place: -math.prod(place[3].shape)):
        own, is_table = "float32" if name in floats else weights, isinstance(module, nn.Embedding)
        setattr(module, key, encoded_parameter(source(name, unfilled), own, name, is_table))
    if weights != "float32":
        model.freeze()


def float_matrices(model: nn.Module) -> list[str]:
    """Those that a narrow model keeps in float32, as when the format would have ruined them."""
    matrices = {name: one for name, one in model.named_parameters() if one.ndim == 2}
    floats = [name for name, one in matrices.items() if type(one) is Parameter]
    return floats if len(floats) < len(matrices) else []


def check_format(owner: str, weights: object) -> None:
    if not isinstance(weights, str) or weights not in WEIGHT_FORMATS:
        choices = ", ".join(f'"{name}"' for name in WEIGHT_FORMATS)
        raise ValueError(f"[{owner}] expected weights to be one of {choices}, got {weights!r}")
